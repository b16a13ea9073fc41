"""Stands in for `python`: has the server of `warm.py` run the arguments, on our streams."""

import json
import os
import socket
import sys
from pathlib import Path

if __name__ == "__main__":
    request = {"arguments": sys.argv[2:], "folder": str(Path.cwd()), "environment": {**os.environ}}
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(sys.argv[1])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        status = server.recv(1)
    sys.exit(status[0] if status else "the forked Python died")
