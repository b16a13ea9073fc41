"""Dumps, name maps, and files that are damaged or hostile."""

import json
import os
import random
import resource
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from difftest_capture import CaptureError, _name_map, capture
from difftest_capture.__main__ import main
from safetensors.torch import save_file

MAP = """\
# An engine with its own names
compute_dtype: f32
world_size: 1
files: "gpu{rank}/pass{step}.pt"
axes: &usual [position, batch, feature]
tensors:
  source: input_ids
  source_mask: attention_mask
  target: decoder_input_ids
  dec.{i}.norm: decoder.block.{i}.layer.0.layer_norm
  dec.{i}.qkv:
    to:
      - decoder.block.{i}.layer.0.SelfAttention.q
      - decoder.block.{i}.layer.0.SelfAttention.k
      - decoder.block.{i}.layer.0.SelfAttention.v
    axes: *usual
    sizes: [1, 1, 1]
    groups: 3
  dec.{i}.context:
    to: decoder.block.{i}.layer.0.SelfAttention.o.input
    axes: [batch, head, position, feature]
  "scratch*": []
"""


@pytest.fixture
def convert(tmp_path, capsys):
    """Converts `dumps` to `trace`, and gives what was printed."""
    (tmp_path / "dumps").mkdir()

    def run(names=None, code=0):
        arguments = ["convert", str(tmp_path / "dumps"), str(tmp_path / "trace")]
        if names is not None:
            (tmp_path / "map.yaml").write_bytes(names.encode() if isinstance(names, str) else names)
            arguments.append(f"--map={tmp_path / 'map.yaml'}")
        capsys.readouterr()
        assert main(arguments) == code
        assert (tmp_path / "trace").exists() == (code == 0)
        return "".join(capsys.readouterr())

    return run


def test_a_map_renames_splits_and_transposes(t5, batch, convert, judge, read, tmp_path):
    with capture(t5, tmp_path / "truth"):
        t5.generate(**batch, max_new_tokens=11, min_new_tokens=11)
    truth = read(tmp_path / "truth")
    (tmp_path / "dumps" / "gpu0").mkdir()
    for step in range(11):
        dump = {"target": truth[f"decoder_input_ids@{step}"].T, "scratch.1": torch.ones(1)}
        if step == 0:
            dump |= {"source": batch["input_ids"].T, "source_mask": batch["attention_mask"].T}
        for i in (0, 1):
            layer = f"decoder.block.{i}.layer.0"
            q, k, v, context = (
                truth[f"{layer}.SelfAttention.{leaf}@{step}"].unflatten(-1, (3, 6))
                for leaf in ("q", "k", "v", "o.input")
            )
            dump[f"dec.{i}"] = {
                "norm": truth[f"{layer}.layer_norm@{step}"].transpose(0, 1),
                "qkv": torch.cat([q, k, v], -1).flatten(2).transpose(0, 1),
                "context": context.transpose(1, 2),
            }
        torch.save(dump, tmp_path / "dumps" / "gpu0" / f"pass{step + 1}.pt")
    convert(MAP)
    converted = read(tmp_path / "trace")
    assert len(converted) == 2 + 11 * 11
    assert all(torch.equal(value, truth[name]) for name, value in converted.items())
    assert judge(tmp_path / "trace", "--model", t5.name_or_path)["verdict"] == "consistent"


def test_a_compacted_trace_is_refused(convert, tmp_path):
    save_file({"a": torch.zeros(1, 1, 2)}, tmp_path / "dumps" / "x.safetensors", {"tables": "{}"})
    assert "compacted trace" in convert(code=2)


def test_each_kind_of_file(convert, read, tmp_path):
    dumps, value = tmp_path / "dumps", torch.arange(12.0).reshape(1, 2, 6)
    torch.save(value.bfloat16(), dumps / "lm_head.pt")
    np.savez(dumps / "rank_1.npz", big=value.numpy().astype(">f4"), text=np.array("passed over"))
    np.save(dumps / "input_ids.npy", np.array([5, 1]))
    for step in (3, 4):
        meta = {"name": "gate_up", "rank": 1, "layer_id": 7, "forward_pass_id": step}
        torch.save({"value": value[0], "meta": meta}, dumps / f"dump_index={step}.pt")
    said = convert(
        "tensors:\n  gate_up: {to: ['gate.{layer_id}', up], sizes: [2, 1]}\n  lm_hed: lm_head"
    )
    assert "'lm_hed' matched nothing. Did you mean 'lm_head'?" in said
    first, second = (read(tmp_path / "trace", rank) for rank in (0, 1))
    assert first["lm_head"].dtype == torch.bfloat16 and first["input_ids"].tolist() == [5, 1]
    assert second.keys() == {"big", "gate.7@0", "gate.7@2", "up@0", "up@2"}
    assert torch.equal(second["big"], value)
    assert torch.equal(second["up@2"], value[0, :, 4:])


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["zip", "legacy", "npz"])
def test_a_file_that_asks_to_run_code_is_refused_and_nothing_runs(convert, tmp_path, kind):
    proof = tmp_path / "ran"
    path = tmp_path / "dumps" / ("x.npz" if kind == "npz" else "x.pt")
    if kind == "npz":
        np.savez(path, x=np.array([Touch(proof)]))
    else:
        torch.save({"x": Touch(proof)}, path, _use_new_zipfile_serialization=kind == "zip")
    assert str(path) in convert(code=2)
    assert not proof.exists()
    # The file is no dud: a loader that trusts it does run it.
    (np.load(path, allow_pickle=True) if kind == "npz" else torch.load(path, weights_only=False))[
        "x"
    ]
    assert proof.exists()


@pytest.mark.parametrize(
    ("content", "names", "words"),
    [
        (torch.zeros(1).expand(1 << 40), None, "huge view"),
        ({"a": torch.zeros(2, 5)}, "tensors: {a: [b, c]}", "does not divide into 2"),
        ({"a": torch.zeros(2), "b": torch.zeros(2)}, "tensors: {'*': c}", "two tensors become c"),
        ({"a": torch.zeros(2)}, "tensors: {a: 'b.{i}'}", "nothing gives {i}"),
        ({"a": torch.zeros(2)}, "files: y.pt", "like 'x.pt'"),
        ({"a1": torch.zeros(2), "a3": torch.zeros(2)}, "tensors: {'a{step}': a}", "lacks step 2"),
        ({"\x1b[2J": torch.zeros(2)}, None, "\\x1b[2J"),
        ({"a": 1}, None, "no tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dumps_that_do_not_fit_are_refused(convert, tmp_path, content, names, words):
    torch.save(content, tmp_path / "dumps" / "x.pt")
    assert words in convert(names, code=2)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("tensor: {a: b}", "Did you mean 'tensors'?"),
        ("tensors: {a: {to: b, axis: [position]}}", "Did you mean 'axes'?"),
        ("axes: [batch, positions]", "Did you mean 'position'?"),
        ("model: a\nmodel: b", "twice"),
        ("tensors:\n\ta: b", "line 2"),
        ("tensors: {'*a*a*a*a*b': c}", "wildcards"),
        ("model: !!python/object/apply:os.getcwd []", "must be one line of text"),
        ("model: \0a", "Save it as UTF-8"),
        ('engine: "\\ud800"', "must be one line of text"),
        ("a: &a [*a]", "recursive"),
        ("", "0 YAML documents"),
        ("[" * 10_000, "nested past the limit"),
        ("#" * 300_000, "over the limit"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "expand",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_map_is_refused(convert, names, words):
    said = convert(names, code=2)
    assert words in said and "map.yaml" in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_map_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "map.yaml").write_bytes(f"\ufeff{MAP}".replace("\n", "\r\n").encode(encoding))
    names = _name_map.load(tmp_path / "map.yaml")
    assert names.metadata == {"compute_dtype": "f32"}
    assert names.rules[3].targets == ["decoder.block.{i}.layer.0.layer_norm"]


@pytest.mark.parametrize("emoji", ["🚀", "👩\u200d💻", "\U0001fae8"], ids=ascii)
@pytest.mark.parametrize("is_escaped", [False, True])
def test_an_emoji_in_the_engine(convert, metadata, tmp_path, emoji, is_escaped):
    torch.save(torch.ones(3), tmp_path / "dumps" / "lm_head.pt")
    convert(json.dumps({"engine": f"fast {emoji}"}, ensure_ascii=is_escaped))
    assert metadata(tmp_path / "trace")["engine"] == f"fast {emoji}"


def test_difftest_shows_an_emoji_in_the_engine(t5, batch, judge, tmp_path):
    with capture(t5, tmp_path, engine="fast 👩\u200d💻"):
        t5.generate(**batch, max_new_tokens=1)
    assert "fast 👩\u200d💻" in json.dumps(judge(tmp_path)["run"], ensure_ascii=False)


def test_the_map_reader_survives_mutations(tmp_path):
    """`DIFFTEST_FUZZ=FIRST..END` chooses the seeds."""
    first, end = map(int, os.environ.get("DIFFTEST_FUZZ", "0..500").split(".."))
    words = [
        *"[]{}*&!|>'\"\t\n\0\ufeff²",
        ": ",
        "- ",
        "? ",
        "---\n",
        "*usual",
        "{name}",
        "9" * 5000,
    ]
    words += ['"\\UFFFFFFFF"', '"\\ud800"', "%YAML 9.9\n", "[" * 40, "{i}{j}", "<<: "]
    peak, outcomes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, Counter()
    for seed in range(first, end):
        rng, data = random.Random(seed), bytearray(MAP.encode())
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(data)), rng.randrange(len(data))
            edits = b"", rng.randbytes(1), rng.choice(words).encode(), data[source : source + 30]
            data[at : at + rng.choice([0, 1, 9])] = rng.choice(edits)
        (tmp_path / "map.yaml").write_bytes(data)
        try:
            for rule in _name_map.load(tmp_path / "map.yaml").rules:
                rule.source.match("dec.11.qkv")
            outcomes["read"] += 1
        except CaptureError:
            outcomes["refused"] += 1
        except Exception as error:
            pytest.fail(f"DIFFTEST_FUZZ={seed}..{seed + 1}: {error!r}")
    assert end - first < 500 or len(outcomes) == 2
    # In KiB.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 100_000
