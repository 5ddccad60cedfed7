"""Runs every kernel under compute-sanitizer's memcheck, racecheck and synccheck, side by side."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

TOOLS = ("memcheck", "racecheck", "synccheck")
SHOWN_LINES = 25


def start(tool, share, shares, log):
    # The padding keeps an overrun from landing in the next allocation.
    options = ["--padding", "4096"] if tool == "memcheck" else []
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *options]
    with log.open("w") as output:
        return subprocess.Popen(
            [*sanitizer, sys.executable, "-m", "sanitizer.workload", str(share), str(shares)],
            cwd=Path(__file__).parents[1],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def first_report(lines):
    """From the step that drew the first complaint."""
    complaints = (i for i, line in enumerate(lines) if i and line.startswith(("=====", "Trace")))
    first = max(next(complaints, len(lines)) - 1, 0)
    return "\n".join(lines[first : first + SHOWN_LINES])


def main():
    parser = argparse.ArgumentParser(prog="python -m sanitizer", description=__doc__)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="only this tool")
    parser.add_argument("--logs", type=Path, default=Path(__file__).parents[2] / "build/sanitizer")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)

    shares = min(max(os.cpu_count() // 4, 1), 4)
    runs = {}
    for tool in options.tool or TOOLS:
        for share in range(shares):
            log = options.logs / f"{tool}-{share}.log"
            runs[log] = start(tool, share, shares, log)

    for log, process in runs.items():
        failed = process.wait()
        lines = log.read_text().splitlines()
        print(f"{'FAILED' if failed else 'clean'}: {log}: {lines[-1].strip('= ')}", flush=True)
        if failed:
            print(first_report(lines), flush=True)
    sys.exit(any(process.returncode for process in runs.values()))


if __name__ == "__main__":
    main()
