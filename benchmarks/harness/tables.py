"""One suite's rows as Markdown tables. Every summary is a geometric mean over the cases."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean

from . import results, targets
from .cases import FORMATS
from .results import FAST_SUM, OURS, UNQUANTIZED, Row
from .suites import SUITES

NOISE = 0.02  # a fast sum that is closer than this to the default gets no figure of its own

Figure = Callable[[Row], float | None]


def table_row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(table_row, [header, ["---", *["--:"] * (len(header) - 1)], *rows]))


def cell(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)


def over_cases(
    rows: list[Row], figure: Figure, reduce: Callable[[list[float]], float] = geometric_mean
) -> float | None:
    """None if any case lacks the figure: leaving out a failed case would flatter the rest."""
    present = [value for value in map(figure, rows) if value is not None]
    return reduce(present) if rows and len(present) == len(rows) else None


def progress(row: Row) -> str:
    """One line for a case that has just run. Ours in other forms have their ratio to "ours"."""
    parts = []
    for name, time in row["us"].items():
        ratio = results.is_ours(name) and name != OURS and results.time_ratio(row, name, OURS)
        parts.append(f"{name} {time:.1f}" + (f" ({ratio:.3f})" if ratio else ""))
    parts += (f"{name} FAILED: {why}" for name, why in row["failed"].items())
    return f"{row['case']}: {'; '.join(parts)}"


def beside_target(text: str, value: float | None, target: float | None) -> str:
    if target is None or value is None:
        return text
    return f"{text} ({target}{', missed' if value < target else ''})"


class Summary:
    """A suite's rows by format and column."""

    def __init__(self, suite: str, rows: list[Row]) -> None:
        self.suite, self.rows = suite, rows
        self._counts = Counter((case.format, case.column) for case in SUITES[suite].cases)
        self._columns = list(dict.fromkeys(column for _, column in self._counts))
        self._formats = [each for each in FORMATS if any(row["format"] == each for row in rows)]

    def _cases(self, format: str, column: str) -> list[Row]:
        return [row for row in self.rows if (row["format"], row["column"]) == (format, column)]

    def _entry(self, format: str, column: str, text: Callable[[list[Row]], str]) -> str:
        cases, count = self._cases(format, column), self._counts[format, column]
        part = f" ({len(cases)} of {count} cases)" if len(cases) < count else ""
        return text(cases) + part if cases else ""

    def _table(self, columns: dict[str, list[str]]) -> str:
        """Each column has a cell for each format. An empty column is left out."""
        shown = {title: cells for title, cells in columns.items() if any(cells)}
        lines = zip((f"`{format}`" for format in self._formats), *shown.values(), strict=True)
        return table([SUITES[self.suite].axis, *shown], lines)

    def _of_each(self, text: Callable[[list[Row]], str]) -> str:
        return self._table(
            {c: [self._entry(f, c, text) for f in self._formats] for c in self._columns}
        )

    def speed_ups(self, with_targets: bool = False) -> str:
        """Over the best peer of each case, with the fast sum's beside it where that differs."""

        def default(format: str, column: str) -> str:
            cases = self._cases(format, column)
            mean = over_cases(cases, results.speed_up)
            text = self._entry(format, column, lambda _: cell(mean))
            aims = targets.MEANS.get(self.suite, {}).get(format)
            if with_targets and aims and len(cases) == self._counts[format, column]:
                return beside_target(text, mean, aims[self._columns.index(column)])
            return text

        def fast(cases: list[Row]) -> str:
            gain = over_cases(cases, lambda row: results.time_ratio(row, OURS, FAST_SUM))
            if gain is None or abs(gain - 1) < NOISE:
                return ""
            return cell(over_cases(cases, functools.partial(results.speed_up, name=FAST_SUM)))

        def worst(format: str) -> str:
            own = [row for row in self.rows if row["format"] == format]
            least = over_cases(own, results.speed_up, min)
            aim = targets.WORST_CASE.get(self.suite) if with_targets else None
            return beside_target(cell(least), least, aim)

        columns = {}
        for column in self._columns:
            columns[column] = [default(format, column) for format in self._formats]
            columns[f"{column}, fast sum"] = [fast(self._cases(f, column)) for f in self._formats]
        return self._table(columns | {"Worst case": list(map(worst, self._formats))})

    def shares(self) -> str:
        """Our share of the limit, with the best peer's in brackets."""

        def text(cases: list[Row]) -> str:
            ours = over_cases(cases, results.share_of_limit)
            peer = over_cases(cases, lambda r: results.share_of_limit(r, results.best_peer(r)))
            return f"{cell(ours, '.0%')} ({cell(peer, '.0%')})"

        return self._of_each(text)

    def time_of(self, name: str, spec: str = ".2f") -> str:
        """That contender's time over our default's, in the cases that it entered."""
        entered = Summary(self.suite, [r for r in self.rows if name in {*r["us"], *r["failed"]}])
        ratio = functools.partial(results.time_ratio, name=name, other=OURS)
        return entered._of_each(lambda cases: cell(over_cases(cases, ratio), spec))

    def provenance(self) -> str:
        """The cards, and the contenders that are absent from some cases."""
        cards = " and ".join(sorted({row["gpu"] for row in self.rows}))
        failures = Counter(name for row in self.rows for name in row["failed"])
        absent = ", ".join(f"`{name}` in {count}" for name, count in failures.items())
        return f"{len(self.rows)} cases on {cards}." + (
            f" Did not run: {absent}." if absent else ""
        )

    def everything(self) -> str:
        """What a run prints at its end."""
        tables = {}
        if any(map(results.best_peer, self.rows)):
            title = "Speed-up over the best peer, with the target in brackets"
            tables[title] = self.speed_ups(with_targets=True)
        if any(map(results.share_of_limit, self.rows)):
            tables["Share of the limit, with the best peer's in brackets"] = self.shares()
        for name in dict.fromkeys(name for row in self.rows for name in row["us"]):
            if name == UNQUANTIZED or (results.is_ours(name) and name != OURS):
                tables[f"The time of '{name}' over ours"] = self.time_of(name, ".3f")
        parts = (f"### {title}\n\n{body}" for title, body in tables.items())
        return "\n\n".join([f"## {self.suite}", self.provenance(), *parts])
