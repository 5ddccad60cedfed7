"""A comparison as Markdown tables. Every summary is a geometric mean over the cases."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean
from typing import Any

from .score import Result, Times, by_regime, group


def table_row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(table_row, [header, ["---"] * len(header), *rows]))


def cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def over_cases(
    values: Iterable[float | None],
    spec: str,
    reduce: Callable[[list[float]], float] = geometric_mean,
) -> str:
    """A dash if any case lacks the value: leaving out a failed case would flatter the rest."""
    each = list(values)
    present = [value for value in each if value is not None]
    return cell(reduce(present) if len(present) == len(each) else None, spec)


def progress(row: dict[str, Any]) -> str:
    """One line for a case that has just run. Ours in other forms have their ratio to "ours"."""
    us, parts = row["us"], []
    for name, time in us.items():
        compared = name.startswith("ours") and name != "ours" and "ours" in us
        parts.append(f"{name} {time:.1f}" + (f" ({time / us['ours']:.3f})" if compared else ""))
    parts += (f"{name} FAILED: {why}" for name, why in row["failed"].items())
    return f"{row['case']}: {', '.join(parts)}"


def summary(results: list[Result]) -> str:
    header = ["Family", "Regime", "Cases", "Speed-up", "Worst case"]
    return table(
        [*header, "Ours, share of limit", "Best peer, share of limit"],
        (
            [
                *regime,
                len(cases),
                over_cases((r.speed_up for r in cases), ".2f"),
                over_cases((r.speed_up for r in cases), ".2f", min),
                over_cases((r.share_of_limit("ours") for r in cases), ".0%"),
                over_cases((r.share_of_limit(r.best_peer) for r in cases), ".0%"),
            ]
            for regime, cases in by_regime(results).items()
        ),
    )


def time_against(results: list[Result], name: str, other: str) -> str:
    """How many times as long `name` takes as `other`, in the regimes where it ran."""
    return table(
        ["Family", "Regime", "Time ratio", "Smallest", "Largest"],
        (
            [
                *regime,
                over_cases((r.time_ratio(name, other) for r in cases), ".2f"),
                over_cases((r.time_ratio(name, other) for r in cases), ".2f", min),
                over_cases((r.time_ratio(name, other) for r in cases), ".2f", max),
            ]
            for regime, cases in by_regime(results).items()
            if any(name in r.us for r in cases)
        ),
    )


def every_case(results: list[Result]) -> str:
    header = ["Weights", "Tokens per weight", "Ours, µs", "Share of limit"]
    return table(
        [*header, "Best peer", "Its µs", "Speed-up"],
        (
            [
                r.case.shape,
                r.case.rows,
                cell(r.us.get("ours"), ".1f"),
                cell(r.share_of_limit("ours"), ".0%"),
                r.best_peer or "-",
                cell(r.us.get(r.best_peer or ""), ".1f"),
                cell(r.speed_up, ".2f"),
            ]
            for r in results
        ),
    )


def other_builds(results: Iterable[Times]) -> list[str]:
    return list(dict.fromkeys(name for r in results for name in r.us if name.startswith("ours @")))


def headed(tables: dict[str, str]) -> str:
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in tables.items())


def sections(results: list[Result], cases: bool) -> str:
    """All the tables, each under its heading; `cases` adds those that list every case."""
    tables = {"Speed-up over the best peer of each case": summary(results)}
    for title, name, other in [
        ("Ours on SGLang's W4A8 layout, against SGLang", "ours_sglang_layout", "sgl_w4a8"),
        ("The batch-invariant mode, against the default", "ours_batch_invariant", "ours"),
        *((f"{name}, against ours", name, "ours") for name in other_builds(results)),
    ]:
        if any(r.time_ratio(name, other) for r in results):
            tables[title] = time_against(results, name, other)
    if failures := [[r.case, name] for r in results for name in r.failed]:
        tables["Failed to run, or gave a wrong result"] = table(["Case", "Contender"], failures)
    if cases:
        for family, members in group(results, lambda case: case.family).items():
            tables[f"Every case: {family}"] = every_case(members)
    return headed(tables)
