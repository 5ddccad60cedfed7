"""Time and peak memory of `paddle-qgemm convert`, on real models and on growing ones. Linux only.

    python benchmarks/convert_scaling.py [--only {models,scaling,sources}]

`models` converts SmolLM2 and Granite to each format. `scaling` converts 1 to 10 copies of SmolLM2
as one checkpoint. `sources` repacks random weights in each quantized layout. Each run is a new
process, with the source in the page cache. Its memory is the sum of the peak resident sizes of all
its processes, so shared pages count more than once. The temporary folder needs 5 GB. The exit
status is 1 if a target is missed.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from paddle_qgemm.sources.listing import locate, weight_files
from paddle_qgemm.storage.files import open_safetensors, write_safetensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
COPIES = (1, 2, 5, 10)

GRANITE_SECONDS = {"fp8": 90, "block_fp8": 90, "w4a8": 300, "mxfp4": 300, "sparse_fp8": 90}
# What rounding or pruning bell-shaped weights can cost; more is a broken conversion.
ERROR_LIMITS = {"fp8": 0.03, "block_fp8": 0.03, "w4a8": 0.15, "mxfp4": 0.15, "sparse_fp8": 0.4}


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    memory: int
    misses: list[str]


def peak_memories(pid: int) -> Iterator[tuple[str, int]]:
    """Yield the peak resident bytes so far of a process and of each of its children."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it may end at any moment
            status = dict(
                re.findall(r"^(Pid|PPid|VmHWM):\s+(\d+)", (path / "status").read_text(), re.M)
            )
            if str(pid) in (status["Pid"], status["PPid"]) and "VmHWM" in status:
                yield status["Pid"], 1024 * int(status["VmHWM"])


def measure(label: str, source: Path, format: str | None, scratch: Path) -> Run:
    """Convert once, check the result, and print a row of the table. No format is a repack."""
    for path in weight_files(source)[0]:
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
            shutil.copyfileobj(file, nowhere)
    command = [sys.executable, "-m", "paddle_qgemm.cli", "convert", str(source)]
    command += [str(scratch / "out"), "--json", *(["--format", format] if format else [])]
    command += ["--prune", "magnitude"] if format == "sparse_fp8" else []
    peaks: dict[str, int] = {}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile("w+") as errors:
        before = os.times()
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        while process.poll() is None:
            peaks.update(peak_memories(process.pid))
            time.sleep(0.1)
        after = os.times()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(errors.read())
        report = json.load(output)
    shutil.rmtree(scratch / "out")

    seconds, memory = after.elapsed - before.elapsed, sum(peaks.values())
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    error = max(weight["error"] for weight in report["weights"])
    is_right = 0 < error < ERROR_LIMITS[format] if format else error == 0
    format = format or report["weights"][0]["format"]
    largest = max(weight["bytes_before"] for weight in report["weights"])
    print(
        f"| {label} | {format} | {report['bytes_before'] / 1e6:.0f} | "
        f"{report['bytes_after'] / 1e6:.0f} | {error:.1%} | {seconds:.1f} | {cpu:.1f} | "
        f"{memory / 1e6:.0f} |",
        flush=True,
    )
    missed = {"error": not is_right, "memory": memory > 1e9 + 6 * largest}
    return Run(seconds, cpu, memory, [f"{label}, {format}: {k}" for k, v in missed.items() if v])


def models(scratch: Path) -> Iterator[str]:
    for label, name in (("SmolLM2-135M", SMOLLM2), ("Granite 3.1 1B", GRANITE)):
        source = locate(name)
        for format, limit in GRANITE_SECONDS.items():
            run = measure(label, source, format, scratch)
            yield from run.misses
            if name == GRANITE and run.seconds > limit:
                yield f"{label}, {format}: over {limit} s"


def scaling(scratch: Path) -> Iterator[str]:
    original, source = locate(SMOLLM2), scratch / "copies"
    tensors, metadata = open_safetensors(original / "model.safetensors")
    source.mkdir()
    runs = {}
    for count in range(1, max(COPIES) + 1):
        arrays = {f"copy{count}.{name}": tensor.read() for name, tensor in tensors.items()}
        write_safetensors(source / f"copy{count}.safetensors", arrays, metadata)
        if count in COPIES:
            os.sync()  # or the conversion's own writes would wait for these
            runs[count] = measure(f"SmolLM2 x {count}", source, "fp8", scratch)
            yield from runs[count].misses
    smallest, largest = runs[min(COPIES)], runs[max(COPIES)]
    if largest.cpu_seconds > 1.2 * max(COPIES) * smallest.cpu_seconds:
        yield "time grows faster than the checkpoint"
    if largest.memory > 1.25 * smallest.memory:
        yield "memory grows with the checkpoint"


def random_layer(source: str, n: int, k: int) -> dict[str, np.ndarray]:
    rng, fp8 = np.random.default_rng(0), ml_dtypes.float8_e4m3fn

    def codes(rows: int, size: int, dtype: DTypeLike, mask: int = 0xFF) -> np.ndarray:
        return (rng.integers(0, 256, (rows, size), np.uint8) & mask).view(dtype)

    def scales(*shape: int) -> np.ndarray:
        return rng.uniform(0.01, 0.02, shape).astype(np.float16)

    if source == "block FP8":
        return {"weight": codes(n, k, fp8, 0xF7), "weight_scale_inv": scales(n // 128, k // 128)}
    if source == "int4 in groups of 32":
        return {"weight_packed": codes(n, k // 2, "i4"), "weight_scale": scales(n, k // 32)}
    if source == "NVFP4":
        inner = {"weight_scale": codes(n, k // 16, fp8, 0x77), "weight_scale_2": scales(1)}
        return {"weight": codes(n, k // 2, "u1"), **inner}
    if source == "wint4":
        return {"quant_weight": codes(n // 2, k, "i1"), "weight_scale": scales(n)}
    values = codes(k, n // 2, "i4") if source == "AWQ" else codes(k // 8, 4 * n, "i4")
    zeros = codes(k // 128, n // 2, "i4", 0x77)
    return {"qweight": values, "qzeros": zeros, "scales": scales(k // 128, n)}


def sources(scratch: Path) -> Iterator[str]:
    """Each has 1 GB, in the shapes of Qwen2.5-72B's MLP and of DeepSeek-V3's experts."""
    runs = {}
    for name in ("block FP8", "AWQ", "GPTQ", "int4 in groups of 32", "NVFP4", "wint4"):
        (source := scratch / "source").mkdir()
        if name == "GPTQ":
            (source / "quantize_config.json").write_text('{"sym": false}')
        for count, (n, k) in ((1, (29568, 8192)), (26, (2048, 7168)), (26, (7168, 2048))):
            layer = random_layer(name, n, k)
            for copy in range(count * (1 if name == "block FP8" else 2)):
                arrays = {f"{n}.{copy}.fc.{key}": array for key, array in layer.items()}
                write_safetensors(source / f"{n}.{copy}.safetensors", arrays, {"format": "pt"})
        os.sync()
        runs[name] = measure(name, source, None, scratch)
        shutil.rmtree(source)
        yield from runs[name].misses
        if runs[name].cpu_seconds > 2 * runs["block FP8"].cpu_seconds:
            yield f"{name} takes more than twice the time of block FP8"


def main() -> None:
    suites = {"models": models, "scaling": scaling, "sources": sources}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=suites)
    only = parser.parse_args().only
    print(f"{len(os.sched_getaffinity(0))} cores\n")
    print("| Source | Format | MB before | MB after | Largest error | Wall s | CPU s | Peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        misses = [m for name in ([only] if only else suites) for m in suites[name](Path(scratch))]
    if misses:
        sys.exit("missed: " + "; ".join(misses))


if __name__ == "__main__":
    main()
