"""The options of the benchmarks that time cases, and the run of a suite."""

import argparse
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from . import isolation, jit, launch, results, tables
from .cases import FORMATS, Case
from .results import Row

AnyCase = TypeVar("AnyCase", bound=Case)
Named = TypeVar("Named")


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("formats", nargs="*", help=f"by default all: {', '.join(FORMATS)}")
    parser.add_argument(
        "--match",
        action="append",
        metavar="WORDS",
        help="only cases whose name has all these words; may be repeated",
    )
    parser.add_argument("--json", type=Path, help="by default in build/, named after the benchmark")
    launch.add_library_option(parser)
    return parser


def chosen(every: Sequence[Named], args: argparse.Namespace) -> list[Named]:
    """A case's name starts with its format."""
    if unknown := set(args.formats) - set(FORMATS):
        sys.exit(f"unknown formats {sorted(unknown)}; choose from {', '.join(FORMATS)}")

    def is_chosen(words: list[str]) -> bool:
        matches = any(set(wanted.split()) <= set(words) for wanted in args.match or [""])
        return matches and words[0] in (args.formats or FORMATS)

    if cases := [case for case in every if is_chosen(str(case).split())]:
        return cases
    sys.exit(f"no case matches; they have names like '{every[0]}'")


def result_file(name: str, args: argparse.Namespace) -> Path:
    path: Path = args.json or Path(f"build/{name}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def run(
    suite: str,
    cases: Sequence[AnyCase],
    args: argparse.Namespace,
    measure: Callable[[AnyCase, Collection[str]], Row],
    compiling_jobs: Mapping[str, Callable[[], object]],
) -> list[Row]:
    """Saves after every case, so a run that is cut short keeps what it has."""
    path, rows = result_file(suite, args), []
    if not args.warm_only:
        launch.our_library()  # a missing build fails here, before the peers spend minutes compiling
    gpu = launch.use_the_gpu()
    jit.warm_as_asked(args, compiling_jobs)
    for row, case in zip(isolation.measured(cases, measure), cases, strict=True):
        place = {"suite": suite, "format": case.format, "column": case.column, "gpu": gpu}
        rows.append({"case": str(case), **place, **row})
        print(tables.progress(rows[-1]), flush=True)
        results.save(path, rows)
    print("\n" + tables.Summary(suite, rows).everything(), flush=True)
    return rows


def exit_if_ours_failed(rows: list[Row]) -> None:
    if failed := [f"{r['case']}: {n}" for r in rows for n in filter(results.is_ours, r["failed"])]:
        sys.exit("\n".join(["our kernels failed in:", *failed]))
