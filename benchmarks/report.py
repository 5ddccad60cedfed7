"""Publishes results: merges them into docs/performance.json, and rewrites the manual's tables.

A run may hold any of a suite's cases, and replaces the published rows of those alone. It needs no
GPU and no PyTorch.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from .harness import results
from .harness.results import Row
from .harness.suites import SUITES
from .harness.tables import Summary

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "docs" / "performance.json"
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"

# A page has a table between `<!-- SUITE: KIND -->` and `<!-- end -->`.
_REGION = re.compile(r"<!-- (?P<suite>\w+): (?P<kind>[^>]+) -->\n.*?<!-- end -->", re.DOTALL)
_OWN_FORMS = {
    results.OURS,
    results.FAST_SUM,
    results.BATCH_INVARIANT,
    results.ROW_MAJOR_SCALES,
    results.SGLANG_LAYOUT,
    results.BLOCK_SCALES,
}


def read(path: Path) -> list[Row]:
    rows = json.loads(path.read_text())
    if not isinstance(rows, list) or any(row.get("suite") not in SUITES for row in rows):
        raise ValueError(f"{path} is not a result of linears, blocks, masked or gemms")
    return rows


def as_published(row: Row) -> Row:
    """Without forced plans, other builds and messages, which are of one machine and one day."""

    def is_kept(name: str) -> bool:
        return name in _OWN_FORMS or not results.is_ours(name)

    figures = {key: {n: x for n, x in row[key].items() if is_kept(n)} for key in ("us", "error")}
    facts = {key: row[key] for key in ("suite", "case", "format", "column", "gpu", "limit_us")}
    return facts | figures | {"failed": list(filter(is_kept, row["failed"]))}


def merged(published: list[Row], new: list[Row]) -> list[Row]:
    """In the suites' order. A row is taken whole, so no ratio ever spans two runs."""
    keys = [(name, str(case)) for name, suite in SUITES.items() for case in suite.cases]
    rows = {(row["suite"], row["case"]): row for row in published}
    for row in new:
        if (key := (row["suite"], row["case"])) not in keys:
            print(f"left out {row['case']}: it is not a published case", file=sys.stderr)
        elif results.speed_up(row) is None:
            print(f"left out {row['case']}: it lacks our time, or any peer's", file=sys.stderr)
        else:
            rows[key] = as_published(row)
    return [rows[key] for key in keys if key in rows]


def with_tables(page: str, rows: list[Row]) -> str:
    """A region's kind is "speed-up", "share of limit", or a contender to set against ours."""

    def region(found: re.Match[str]) -> str:
        suite, kind = found.group("suite", "kind")
        summary = Summary(suite, [row for row in rows if row["suite"] == suite])
        body = "Not measured."
        if kind == "speed-up" and summary.rows:
            body = f"{summary.speed_ups()}\n\n{summary.provenance()}"
        elif kind == "share of limit" and any(map(results.share_of_limit, summary.rows)):
            body = summary.shares()
        elif any(kind in row["us"] for row in summary.rows):
            body = summary.time_of(kind)
        return f"<!-- {suite}: {kind} -->\n\n{body}\n\n<!-- end -->"

    return _REGION.sub(region, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*", help="JSON results; a later one wins")
    parser.add_argument(
        "--print", action="store_true", help="only print the tables, beside their targets"
    )
    parser.add_argument("--plot", type=Path, help="draw the published blocks, as PNG or SVG")
    args = parser.parse_args()
    try:
        published, new = read(PUBLISHED), [row for path in args.runs for row in read(path)]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if args.print:
        latest = {(row["suite"], row["case"]): row for row in new or published}.values()
        for suite in dict.fromkeys(row["suite"] for row in latest):
            print(Summary(suite, [r for r in latest if r["suite"] == suite]).everything() + "\n")
        return
    rows = merged(published, new)
    results.save(PUBLISHED, rows)
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), rows))
    if args.plot:
        from .harness.plot import plot  # the tables need no Matplotlib

        plot([row for row in rows if row["suite"] == "blocks"], args.plot)


if __name__ == "__main__":
    main()
