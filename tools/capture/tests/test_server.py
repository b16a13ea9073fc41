"""`difftest-capture server`, against a mock on loopback that answers as each real server does."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from difftest_capture.__main__ import main
from safetensors import safe_open


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(None)

    def do_POST(self):
        self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, body):
        server = self.server
        server.paths.append(self.path)
        status, answer = server.status, self.route(body)
        if self.headers["Authorization"] != server.authorization:
            status = 401
        answer = server.edits.get(self.path, lambda _: None)(answer) or answer
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    def route(self, body):
        kind, folder = self.server.kind, str(self.server.folder)
        if self.path == "/v1/models":
            card = {"id": "served", "owned_by": kind, "root": folder}
            return {"data": [card, {"id": "adapter", "parent": "served"}]}
        if self.path == "/get_server_info":
            return {"model_path": folder, "dtype": "float32", "kv_cache_dtype": "auto"}
        if self.path == "/tokenize":
            return {"tokens": [ord(c) % 50 for c in body["prompt"]]}
        return self.complete(body) if self.path == "/v1/completions" else {}

    def complete(self, body):
        ids, logprobs = list(body["prompt"]), []
        # Short prompts end early, so that rows differ in length at both ends.
        for _ in range(min(body["max_tokens"], len(ids))):
            with torch.no_grad():
                best = self.server.model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
            ids.append(best.indices.item())
            logprobs.append(best.values.item())
        new = ids[len(body["prompt"]) :]
        choice = {"text": "words", "logprobs": {"token_logprobs": logprobs}}
        if self.server.kind == "llamacpp":
            entries = [
                {"id": i, "logprob": x, "bytes": [65]} for i, x in zip(new, logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": [x | {"top_logprobs": [x]} for x in entries]}
        elif self.server.kind == "sglang":
            choice["token_ids"] = new
        else:
            choice["logprobs"]["tokens"] = [f"token_id:{token}" for token in new]
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(new)}
        return {"choices": [choice], "usage": usage}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(llama, tmp_path):
    llama.save_pretrained(tmp_path / "model")
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as mock:
        mock.model, mock.folder, mock.trace = llama, tmp_path / "model", tmp_path / "trace"
        mock.kind, mock.status, mock.authorization = "vllm", 200, None
        mock.edits, mock.paths = {}, []
        mock.words = ["server", f"http://127.0.0.1:{mock.server_port}/v1", f"--trace={mock.trace}"]
        mock.words += ["--prompt=a longer one", "--prompt=ice", "--max-new-tokens=5"]
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


def choice(edit):
    """Changes the first choice of each completion."""
    return {"/v1/completions": lambda answer: edit(answer["choices"][0]) and None}


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
def test_a_healthy_server_is_consistent(server, consistent, kind):
    server.kind = kind
    assert main(server.words + [f"--model={server.folder}"] * (kind == "llamacpp")) == 0
    result = consistent(server.trace)
    assert result["run"]["dtype"] == ("f32" if kind == "sglang" else "bf16")
    assert "one number for each token" in str(result["notes"])


@pytest.mark.parametrize("wrong", [-3.0, None])
def test_a_wrong_logprob_diverges(server, judge, wrong):
    server.edits = choice(lambda x: x["logprobs"]["token_logprobs"].__setitem__(1, wrong))
    assert main(server.words) == 0
    assert judge(server.trace)["verdict"] == "diverged"


def test_a_quantised_cache_is_declared(server, judge):
    server.kind = "sglang"
    server.edits = {"/get_server_info": lambda answer: answer | {"kv_cache_dtype": "fp8_e4m3"}}
    assert main(server.words) == 0
    # This server only says so, and replay finds that its cache is left as it is.
    result = judge(server.trace)
    assert (result["verdict"], result["quantisation"]["kv_cache"]) == ("consistent", None)


def test_tokens_count_only_up_to_one_that_the_server_left_out(server):
    def merge(given):
        entries = given["logprobs"]["content"]
        entries[1:3] = [entries[2] | {"bytes": [65, 65]}]

    server.kind, server.edits = "llamacpp", choice(merge)
    assert main(server.words) == 0
    with safe_open(server.trace / "rank0.safetensors", "pt") as file:
        assert file.get_tensor("token_logprobs@11").shape == (2, 1)


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ({"/v1/models": lambda _: b"<html>\x1b[2J"}, "cannot use the answer"),
        ({"/v1/models": lambda _: {"data": [{"id": "a"}, {"id": "b"}]}}, "--served-name"),
        ({"/tokenize": lambda _: {"tokens": ["a"]}}, "not an id"),
        ({"/tokenize": lambda _: {"tokens": []}}, "has no tokens"),
        ({"/v1/completions": lambda x: x["usage"].update(prompt_tokens=1)}, "and ran 1"),
        (choice(lambda x: x.update(logprobs=None)), "gave no logprobs"),
        (choice(lambda x: x["logprobs"].update(tokens=["the"])), "by their text"),
        (choice(lambda x: x["logprobs"]["token_logprobs"].pop()), "differ"),
        (choice(lambda x: x["logprobs"]["token_logprobs"].__setitem__(0, 9)), "gave logits"),
    ],
)
def test_an_answer_that_cannot_be_trusted_leaves_no_trace(server, capsys, edits, reason):
    server.edits = edits
    assert main(server.words) == 2
    errors = capsys.readouterr().err
    assert reason in errors and "\x1b" not in errors
    assert not server.trace.exists()


def test_a_key_is_sent_and_never_redirected(server, capsys, monkeypatch):
    server.authorization = "Bearer secret"
    assert main(server.words) == 2
    assert "DIFFTEST_SERVER_KEY" in capsys.readouterr().err
    monkeypatch.setenv("DIFFTEST_SERVER_KEY", "secret")
    server.status = 302
    assert main(server.words) == 2
    assert "/elsewhere" not in server.paths
    server.status = 200
    assert main(server.words) == 0
    assert b"secret" not in (server.trace / "rank0.safetensors").read_bytes()
    assert main(server.words) == 2
    assert "holds a trace already" in capsys.readouterr().err


def test_it_needs_no_other_package(server):
    command = [sys.executable, "-S", "-m", "difftest_capture"]
    options = {"cwd": Path(__file__).parents[1], "capture_output": True, "text": True}
    assert subprocess.run([*command, *server.words], **options).returncode == 0
    assert "pip install" in subprocess.run([*command, "convert", "a", "b"], **options).stderr
