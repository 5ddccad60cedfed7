"""Prints a result of benchmarks.compare as the Markdown tables of docs/performance.md."""

import argparse
from pathlib import Path

from .harness import score, tables
from .harness.plot import plot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--plot", type=Path, help="also draw the plot, to this PNG or SVG file")
    args = parser.parse_args()
    gpu, results = score.load(args.json)
    print(tables.sections(results, cases=True))
    if args.plot:
        plot(gpu, results, args.plot)


if __name__ == "__main__":
    main()
