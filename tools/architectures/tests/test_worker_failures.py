"""What the transformers reference refuses, and how its worker may end."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from architectures import runs, tiny


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tiny.build("gpt2", tmp_path_factory.mktemp("model"))
    return folder, runs.trace(tiny.load(folder), tmp_path_factory.mktemp("trace"))


@pytest.fixture
def model(recorded, tmp_path):
    return shutil.copytree(recorded[0], tmp_path / "model")


@pytest.fixture
def run(difftest, recorded, model):
    def run(*flags, python=difftest.python, status=2, **variables):
        command = [difftest.binary, "layer-by-layer", "--trace", recorded[1], "--model", model]
        settings = os.environ | {"DIFFTEST_PYTHON": str(python)} | variables
        done = subprocess.run([*command, *flags], capture_output=True, text=True, env=settings)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status == 2 else done.stdout

    return run


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return path


def restate(model, **settings):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_it_is_chosen_by_itself_and_the_result_says_so(run):
    assert json.loads(run("--format=json", status=0))["run"]["reference"] == "transformers"
    assert "--trace" in run("--reference=native")


def test_our_own_engine_says_how_to_bring_a_trace(difftest, model):
    (doubt,) = difftest.run(f"--model={model}")["doubts"]
    assert doubt.startswith("exit 2") and "--trace" in doubt


def test_no_python_and_no_torch(run, tmp_path):
    assert "set DIFFTEST_PYTHON" in run(python=tmp_path / "absent")
    bare = script(tmp_path / "bare", f'exec "{sys.executable}" -S "$@"')
    error = run(python=bare)
    assert "No module named 'torch'" in error and "install torch and transformers" in error


def test_a_model_that_is_too_new(run, model):
    restate(model, model_type="gpt9")
    assert "does not know the model type 'gpt9': upgrade" in run()


@pytest.mark.parametrize("is_misshapen", [False, True])
def test_a_weight_that_would_be_made_up(run, model, is_misshapen):
    name, weights = "transformer.h.1.mlp.c_fc.weight", load_file(model / "model.safetensors")
    lost = weights.pop(name)
    weights |= {name: lost[:3].clone()} if is_misshapen else {}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    error = run()
    assert name in error and "uninitialised" in error


def test_a_worker_that_is_killed_leaves_no_process(run, tmp_path):
    child = tmp_path / "child"
    body = f'sleep 300 >/dev/null 2>&1 &\necho $! >"{child}"\nread -r line\nkill -9 $$'
    error = run(python=script(tmp_path / "killed", body))
    assert "SIGKILL" in error and "memory" in error
    assert not is_running(int(child.read_text()))


def test_a_worker_that_fails_has_its_last_words_shown(run, tmp_path):
    error = run(python=script(tmp_path / "fails", "echo 'no such symbol' >&2\nexit 7"))
    assert "code 7" in error and "no such symbol" in error


def test_an_interrupted_run_ends_its_worker(difftest, recorded, tmp_path):
    own = tmp_path / "pid"
    python = script(tmp_path / "stuck", f'echo $$ >"{own}.new"\nmv "{own}.new" "{own}"\nsleep 300')
    command = [difftest.binary, "layer-by-layer", "--trace", recorded[1]]
    with subprocess.Popen(command, env=os.environ | {"DIFFTEST_PYTHON": str(python)}) as judge:
        while not own.exists() and judge.poll() is None:
            time.sleep(0.01)
        judge.terminate()
    assert not is_running(int(own.read_text()))


OWN_CODE = """
import os
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel

Path(os.environ["WITNESS"]).touch()

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_repositorys_code_runs_only_by_the_command_line(run, model, tmp_path):
    (model / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    witness, case = tmp_path / "witness", tmp_path / "case.yaml"
    variables = {"WITNESS": str(witness), "HF_MODULES_CACHE": str(tmp_path / "modules")}

    restate(model, auto_map=classes, trust_remote_code=True)
    run(status=0, **variables)
    restate(model, model_type="own", architectures=["OwnModel"])
    assert "--trust-remote-code" in run(**variables)
    case.write_text("trust_remote_code: true\n")
    assert "command line" in run(case, **variables)
    assert not witness.exists()

    run("--trust-remote-code", python=sys.executable, status=0, **variables)
    assert witness.exists()
