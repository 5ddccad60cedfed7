import pytest

from benchmarks.harness import score, tables

pytestmark = pytest.mark.host


def report(*cases):
    """Turns (case, times) pairs into Markdown. Each case's limit is 10 us."""
    rows = [{"case": name, "us": us, "bytes": 31.3e6, "flop": 1} for name, us in cases]
    return tables.sections([score.Result.of(row) for row in rows], cases=True)


def test_speed_up_is_the_geometric_mean_over_each_cases_best_peer():
    text = report(
        ("w4a8 e8 n256 k512 m4", {"a": 80, "b": 90, "ours": 10, "ours_sglang_layout": 5}),
        ("w4a8 e8 n256 k512 m128", {"a": 30, "b": 20, "ours": 40}),
        ("w4a8 e8 n256 k512 m129", {"a": 50, "ours": 25}),
    )
    assert "| w4a8 | MoE decode | 2 | 2.00 | 0.50 | 50% | 25% |" in text
    assert "| w4a8 | MoE prefill | 1 | 2.00 | 2.00 | 40% | 20% |" in text
    assert "| E 8, N 256, K 512 | 128 | 40.0 | 25% | b | 20.0 | 0.50 |" in text


def test_a_case_that_ours_failed_leaves_its_regime_without_a_figure():
    text = report(
        ("block e0 n256 k512 m1", {"a": 20, "ours": 10}),
        ("block e0 n256 k512 m32", {"a": 20, "ours_batch_invariant": 10}),
    )
    assert "| block | dense decode | 2 | - | - | - | 50% |" in text
