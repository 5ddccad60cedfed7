"""Runs every kernel under compute-sanitizer's memcheck, racecheck and synccheck, side by side."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ("memcheck", "synccheck", "racecheck")
SHOWN_LINES = 25


def start(tool, share, shares, log):
    # The padding keeps an overrun from landing in the next allocation.
    options = ["--padding", "4096"] if tool == "memcheck" else []
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *options]
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("w") as output:
        return subprocess.Popen(
            [*sanitizer, sys.executable, "-m", "sanitizer.workload", tool, str(share), str(shares)],
            cwd=ROOT / "unittests",
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": python_path},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that a hung run can be ended with its child
        )


def first_report(lines):
    """From the step that drew the first complaint."""
    complaints = (i for i, line in enumerate(lines) if i and line.startswith(("=====", "Trace")))
    first = max(next(complaints, len(lines)) - 1, 0)
    return "\n".join(lines[first : first + SHOWN_LINES])


def report(log, process, deadline):
    """Waits for a run, says how it went, and returns whether it was clean."""
    try:
        outcome = "FAILED" if process.wait(max(deadline - time.monotonic(), 0)) else "clean"
    except subprocess.TimeoutExpired:
        outcome = "UNFINISHED"
    lines = log.read_text().splitlines() or [""]
    print(f"{outcome}: {log}: {lines[-1].strip('= ')}", flush=True)
    if outcome == "FAILED":
        print(first_report(lines), flush=True)
    return outcome == "clean"


def main():
    parser = argparse.ArgumentParser(prog="python -m sanitizer", description=__doc__)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="only this tool")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/sanitizer")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for all the runs")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)

    shares = min(max(os.cpu_count() // 4, 1), 4)
    runs = {}
    for tool in options.tool or TOOLS:
        for share in range(shares):
            log = options.logs / f"{tool}-{share}.log"
            runs[log] = start(tool, share, shares, log)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # leave no kernel spinning
    deadline = time.monotonic() + options.timeout
    try:
        clean = [report(log, process, deadline) for log, process in runs.items()]
    finally:
        for process in runs.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    sys.exit(not all(clean))


if __name__ == "__main__":
    main()
