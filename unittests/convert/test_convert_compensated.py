"""`convert --calibration` of a mixture whose busy experts make up for one another."""

import pytest
from busy_mixture import DOWN, BusyMixture
from checkpoints import contents, convert, refusal

from paddle_qgemm.convert.calibrated import checks, stage
from support.command import run

pytestmark = pytest.mark.host


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return BusyMixture(tmp_path_factory.mktemp("case"))


@pytest.mark.parametrize("options", [(), ("--layer-format", "gate_up_proj=w8a16")], ids=str)
def test_the_blocks_error_falls_and_is_the_one_reported(case, tmp_path, monkeypatch, options):
    report = convert(case.source, tmp_path / "together", *case.options, *options)
    monkeypatch.setattr(checks, "schedule", lambda *_: None)
    convert(case.source, tmp_path / "alone", *case.options, *options)
    together, alone = (case.error(tmp_path / name, case.unseen) for name in ("together", "alone"))
    assert together < 0.9 * alone
    held_out = case.error(tmp_path / "together", [each[-len(each) // 16 :] for each in case.seen])
    (down,) = (weight for weight in report["weights"] if weight["name"] == DOWN)
    assert down["output_error"] == pytest.approx(held_out, rel=1e-2 if options else 1e-4)


def test_workers_change_no_weight(case, tmp_path):
    for jobs in 1, 2:
        convert(case.source, tmp_path / str(jobs), *case.options, "--jobs", jobs)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def fail(*_):
    raise OSError("the disk is full")


@pytest.mark.parametrize(
    ("stops_in", "kept"),
    [("compensate_mixture", ["solve"]), ("_solved", ["solve", "compensate_mixture"])],
)
def test_a_resume_repeats_nothing_that_was_finished(case, tmp_path, monkeypatch, stops_in, kept):
    convert(case.source, tmp_path / "whole", *case.options)
    command = "convert", case.source, tmp_path / "out", *case.options
    with monkeypatch.context() as patch:
        patch.setattr(stage, stops_in, fail)
        assert "disk is full" in refusal(*command)
    for name in kept:
        monkeypatch.setattr(stage, name, fail)
    assert run(*command).exit_code == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_when_one_expert_changes_the_others_make_up_for_its_new_errors(case, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stage, "_solved", fail)
        refusal("convert", case.source, tmp_path / "out", *case.options)
    changed = case.write(tmp_path / "changed", last_gain=3)
    convert(changed, tmp_path / "out", *case.options, "--force")
    convert(changed, tmp_path / "fresh", *case.options)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
