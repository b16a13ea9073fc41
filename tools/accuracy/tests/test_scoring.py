from dataclasses import asdict

import torch

from accuracy.__main__ import append_line, read_lines
from accuracy.rules import RULES, broken
from accuracy.runner import fails
from accuracy.scoring import Truth, score
from accuracy.tables import reason

TRUTH = Truth("head-order", "a", [1])


def finding(cause, checkpoint="a", ranks=(1,), size=50.0, **more):
    fields = {"checkpoint": checkpoint, "ranks": list(ranks), "error_over_noise": size}
    return {"cause": cause, **fields, **more}


def scored(*findings, truth=TRUTH):
    verdict = "diverged" if findings else "consistent"
    report = {"verdict": verdict, "doubts": [], "findings": list(findings), "checkpoints": []}
    return score(report | {"coverage": {}}, 0, truth)


def test_locating_needs_the_checkpoint_and_the_ranks():
    assert scored(finding("unexplained")).located
    assert not scored(finding("head-order", checkpoint="b")).located
    assert not scored(finding("head-order", ranks=(0, 1))).located


def test_a_wrong_name_counts_in_any_finding():
    result = scored(finding("head-order"), finding("wrong-shard", checkpoint="b"))
    assert result.named
    assert result.wrong_names == ["wrong-shard at b"]


def test_a_cause_that_computes_the_same_is_no_wrong_name():
    truth = Truth("unexplained", "a", [1], alike=("wrong-weight", "k for v"))
    for mistake, wrong in [("k for v", []), ("q for v", ["wrong-weight at a"])]:
        named = finding("wrong-weight", explanation={"mistake": mistake})
        assert scored(named, truth=truth).wrong_names == wrong


def test_a_setting_is_a_right_name_only_if_it_is_the_bugs_own():
    truth = Truth("unexplained", "a", [1], setting="_eps")
    for setting, wrong in [("rms_norm_eps", []), ("rope_theta", ["config-setting at a"])]:
        named = finding("config-setting", explanation={"mistake": f"as though {setting} were 1"})
        assert scored(named, truth=truth).wrong_names == wrong
        assert scored(named).wrong_names


def test_ambiguous_is_wrong_only_without_the_true_cause():
    fair = scored(finding("ambiguous", candidates=["wrong-shard", "head-order"]))
    unfair = scored(finding("ambiguous", candidates=["wrong-shard", "fused-split"]))
    assert (fair.ambiguous, fair.named, fair.wrong_names) == (True, False, [])
    assert unfair.wrong_names
    assert not unfair.ambiguous


def test_a_bug_in_another_form_may_be_located_at_the_next_checkpoint():
    truth = Truth("unexplained", "a", [1], later=(("b", [0, 1]),))
    places = [("a", [1]), ("b", [0, 1]), ("b", [1]), ("c", [0, 1])]
    located = [scored(finding("unexplained", *place), truth=truth).located for place in places]
    assert located == [True, True, False, False]


def test_false_alarms_wrong_names_and_errors_fail_but_misses_do_not():
    def line(*findings, truth):
        return {"views": [asdict(scored(*findings, truth=truth)) | {"truth": truth}]}

    assert fails(line(finding("unexplained"), truth=None))
    assert fails(line(finding("wrong-shard"), truth=TRUTH))
    assert fails({"error": "exit 101"})
    assert not fails(line(truth=TRUTH))
    assert not fails(line(truth=None))


def test_doubts_that_differ_only_in_names_and_numbers_are_one_reason():
    doubts = [
        "Nothing from ranks 1, 2 and 5 after model.layers.0.mlp: record more.",
        "Nothing from ranks 3-4 after lm_head. Record more.",
        'Nothing from rank 0 after "attention, residual add".',
    ]
    assert set(map(reason, doubts)) == {"Nothing from ranks … after …"}


def test_the_usual_rules():
    exact = torch.linspace(1, 2, 100)
    bf16 = exact.bfloat16().float()
    assert broken(bf16, exact, bf16) == set()
    assert broken(exact * 1.01, exact, bf16) == {"3x L2, 5x max"}
    assert broken(exact * 2, exact, bf16) == set(RULES) - {"cosine"}
    assert broken(exact * torch.nan, exact, bf16) == set(RULES)


def test_results_resume_after_a_torn_line(tmp_path):
    path = tmp_path / "results.jsonl"
    append_line(path, {"name": "a"})
    path.write_text(path.read_text() + '{"name": "b", "vi')
    append_line(path, {"name": "c"})
    assert list(read_lines(path)) == ["a", "c"]
