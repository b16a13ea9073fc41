"""Records a command that difftest runs, and that does not know of it.

`site/sitecustomize.py` runs `engines.watch` in each Python process. An engine's module records
into a scratch folder, and once the command has ended `finish` makes the trace of that.
"""
