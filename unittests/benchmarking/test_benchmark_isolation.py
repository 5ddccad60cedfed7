"""One contender that crashes or hangs must not lose the others' times, or the later cases."""

import functools
import os
import time

import pytest

from benchmarks.harness import isolation, jit

pytestmark = pytest.mark.host


def measure(faults, case, barred):
    """`faults` holds what happens in a (case, contender), where "" is the case's own setting up."""
    faults.get((case, ""), lambda: None)()
    names = [name for name in ("peer", "ours") if name not in barred]
    for name in names:
        with isolation.turn_of(name):
            faults.get((case, name), lambda: None)()
    return {"case": case, "us": dict.fromkeys(names, 1), "failed": {}}


def outcome(cases, faults):
    rows = isolation.measured(cases, functools.partial(measure, faults))
    return [(row["case"], list(row["us"]), list(row["failed"])) for row in rows]


def crash():
    os._exit(1)


def hang():
    time.sleep(60)


@pytest.mark.parametrize("fault", [crash, hang])
def test_a_case_runs_again_without_the_contender_that_ended_it(fault, monkeypatch):
    monkeypatch.setattr(isolation, "OUR_PATIENCE", 2)
    assert outcome(["a 1", "a 2", "a 3"], {("a 2", "ours"): fault}) == [
        ("a 1", ["peer", "ours"], []),
        ("a 2", ["peer"], ["ours"]),
        ("a 3", ["peer", "ours"], []),
    ]


def test_a_contender_that_keeps_crashing_sits_out_the_rest_of_that_format_only():
    crashing = [f"a {i}" for i in range(isolation.STRIKES)]
    *_, same_format, other = outcome(
        [*crashing, "a last", "b 0"], {(case, "peer"): crash for case in crashing}
    )
    assert same_format == ("a last", ["ours"], ["peer"])
    assert other == ("b 0", ["peer", "ours"], [])


def test_a_case_that_cannot_be_set_up_counts_as_our_failure_and_loses_no_other():
    rows = outcome(["a 1", "a 2", "a 3"], {("a 2", ""): crash})
    assert rows[1:] == [("a 2", [], ["ours"]), ("a 3", ["peer", "ours"], [])]


def test_a_case_that_an_earlier_one_spoiled_gets_a_fresh_process():
    spoiled = []
    faults = {("a 1", "peer"): lambda: spoiled.append(1), ("a 2", ""): lambda: spoiled and crash()}
    assert outcome(["a 1", "a 2"], faults)[1] == ("a 2", ["peer", "ours"], [])


def test_a_run_in_which_nothing_can_be_set_up_stops_early():
    cases = [f"a {i}" for i in range(10)]
    with pytest.raises(SystemExit, match="3 cases in a row"):
        outcome(cases, {(case, ""): crash for case in cases})


def test_warming_goes_on_after_jobs_that_fail_crash_or_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "PATIENCE", 2)
    jobs = {str(i): (tmp_path / str(i)).touch for i in range(20)}
    jobs |= {"fails": lambda: 1 / 0, "crashes": crash, "hangs": hang}
    assert jit.run_side_by_side(jobs) == len(list(tmp_path.iterdir())) == 20
