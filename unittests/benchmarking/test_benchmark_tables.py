"""From the benchmarks' rows to their tables, and to the manual."""

import json
import sys

import pytest

from benchmarks import report
from benchmarks.harness.moe.cliffs import cliffs
from benchmarks.harness.results import FAST_SUM
from benchmarks.harness.suites import SUITES
from benchmarks.harness.tables import Summary

pytestmark = pytest.mark.host


def rows_of(column, *times, suite="blocks", format="fp8", gpu="NVIDIA H100", failed=()):
    """A row for each of a column's first cases. Each case's limit is 10 us."""
    cases = [case for case in SUITES[suite].cases if (case.format, case.column) == (format, column)]
    facts = {"suite": suite, "format": format, "column": column, "gpu": gpu, "limit_us": 10}
    return [
        {"case": str(case), **facts, "us": us, "error": {}, "failed": dict.fromkeys(failed, "why")}
        for case, us in zip(cases, times, strict=False)
    ]


def lines(table):
    return [line for line in table.splitlines() if "--" not in line]


def test_a_speed_up_is_the_geometric_mean_over_each_cases_best_peer():
    others = {"bfloat16": 1, "ours @old.so": 1}  # neither is a peer
    rows = rows_of("1", *[{"a": 20, "b": 30, "ours": 10, **others}] * 3, {"a": 20, "ours": 40})
    assert lines(Summary("blocks", rows).speed_ups()) == [
        "| Tokens | 1 | Worst case |",
        "| `fp8` | 1.41 | 0.50 |",
    ]


def test_a_mean_says_if_cases_did_not_run_and_is_withheld_if_ours_failed_one():
    rows = rows_of("16", {"a": 30, "ours": 10})
    rows += rows_of("256", *[{"a": 30, "ours": 10}] * 3, {"a": 30})
    assert "| `fp8` | 3.00 (1 of 4 cases) | - | - |" in Summary("blocks", rows).speed_ups()


def test_the_fast_sum_has_a_column_only_where_it_differs():
    rows = rows_of("1", *[{"a": 20, "ours": 10, FAST_SUM: 9.9}] * 4)
    rows += rows_of("4,096", *[{"a": 20, "ours": 10, FAST_SUM: 8}] * 4)
    rows += rows_of("4,096", *[{"a": 11, "ours": 10}] * 4, format="w4a8")
    assert lines(Summary("blocks", rows).speed_ups()) == [
        "| Tokens | 1 | 4,096 | 4,096, fast sum | Worst case |",
        "| `fp8` | 2.00 | 2.00 | 2.50 | 2.00 |",
        "| `w4a8` |  | 1.10 |  | 1.10 |",
    ]


def test_a_run_prints_targets_beside_whole_columns_and_sets_other_builds_against_ours():
    rows = rows_of("1", *[{"a": 10, "ours": 20, "ours @old.so": 25}] * 4)
    rows += rows_of("16", {"a": 10, "ours": 20})
    text = Summary("blocks", rows).everything()
    assert "| `fp8` | 0.50 (1.28, missed) | 0.50 (1 of 4 cases) | 0.50 (0.98, missed) |" in text
    assert "| `fp8` | 50% (100%) |" in text
    assert text.endswith(
        "'ours @old.so' over ours\n\n| Tokens | 1 |\n| --- | --: |\n| `fp8` | 1.250 |"
    )


def test_another_card_has_no_share_of_an_h100s_limit():
    rows = rows_of("1", *[{"a": 10, "ours": 20}] * 4, gpu="NVIDIA H200")
    assert "limit" not in Summary("blocks", rows).everything()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Runs the command on these runs. Returns the page, and the published rows."""
    page, published = tmp_path / "page.md", tmp_path / "published.json"
    page.write_text("before\n<!-- blocks: speed-up -->\nstale\n<!-- end -->\nafter\n")
    published.write_text("[]")
    monkeypatch.setattr(report, "PAGES", [page])
    monkeypatch.setattr(report, "PUBLISHED", published)

    def run(*runs):
        paths = [tmp_path / f"{index}.json" for index in range(len(runs))]
        for path, rows in zip(paths, runs, strict=True):
            path.write_text(json.dumps(rows))
        monkeypatch.setattr(sys, "argv", ["report", *map(str, paths)])
        report.main()
        return page.read_text(), json.loads(published.read_text())

    return run


def test_a_later_run_replaces_whole_rows_and_keeps_the_others(publish):
    publish(rows_of("1", *[{"a": 20, "b": 5, "ours": 10}] * 4), rows_of("16", {"a": 7, "ours": 10}))
    page, rows = publish(rows_of("1", *[{"a": 30, "ours": 10}] * 4, failed=["b"]))
    assert "| `fp8` | 3.00 | 0.70 (1 of 4 cases) | 0.70 |" in page
    assert "5 cases on NVIDIA H100. Did not run: `b` in 4." in page
    assert page.startswith("before\n") and page.endswith("<!-- end -->\nafter\n")
    assert "stale" not in page and "missed" not in page
    assert rows[0]["us"] == {"a": 30, "ours": 10}


def test_only_what_compares_our_default_with_a_peer_is_published(publish, capsys):
    good = rows_of("1", {"a": 20, "ours": 10, "ours @/home/old.so": 9}, failed=["ours plain"])
    other_seed = [good[0] | {"suite": "drawn", "case": "fp8 e0 n128 k128 m1"}]
    _, rows = publish(good, rows_of("16", {"ours": 10}, {"a": 10}), other_seed)
    assert [(row["us"], row["failed"]) for row in rows] == [({"a": 20, "ours": 10}, [])]
    assert capsys.readouterr().err.count("left out") == 3


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_manuals_tables_are_those_of_the_published_results(page):
    text = page.read_text()
    assert report.with_tables(text, report.read(report.PUBLISHED)) == text


@pytest.mark.parametrize(
    ("points", "found"),
    [
        ([(10, 20), (15, 28), (15, 33)], 0),
        ([(10, 20), (7, 19), (12, 22)], 0),  # fewer experts happened to be used
        ([(10, 20), (10, 26), (11, 27)], 1),  # a step up
        ([(10, 20), (12, 17), (13, 18)], 1),  # fewer tokens take longer
    ],
)
def test_a_cliff_is_a_step_that_the_work_does_not_explain(points, found):
    line = [
        {"case": "", "limit_us": limit, "us": {"ours": us}, "plan": {"ours": ""}}
        for limit, us in points
    ]
    assert len(list(cliffs(line))) == found
