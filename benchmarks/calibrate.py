"""Time and GPU memory of `paddle-qgemm convert --calibration --device gpu`, on one layer.

Each case writes a block-FP8 source and its samples from seeded random data, converts it as the
command does, and measures an expert of the result on new inputs, beside plain rounding. It needs
CuPy, no Paddle, and 6 GB in the temporary folder. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import cupy
import ml_dtypes
import numpy as np

from paddle_qgemm import formats
from paddle_qgemm.calibration import admm, methods, mixtures
from paddle_qgemm.calibration.arrays import Array, round_mantissa
from paddle_qgemm.calibration.expert import Expert
from paddle_qgemm.calibration.grids import to_fp8
from paddle_qgemm.convert import run
from paddle_qgemm.convert.calibrated import solving, stage
from paddle_qgemm.convert.calibrated.devices import find_gpus
from paddle_qgemm.convert.calibrated.layers import Calibration
from paddle_qgemm.convert.plan import Options, make_plan
from paddle_qgemm.formats.tiling import TILE, tiles
from paddle_qgemm.sources.source import open_source
from paddle_qgemm.storage.files import write_safetensors
from paddle_qgemm.storage.samples import Origin, Writer
from paddle_qgemm.storage.selection import Selection

LAYER = "model.layers.0.mlp.experts"
FORMATS = "w4a16", "w4a8", "sparse_fp8"
TARGET_SECONDS, TARGET_BYTES = 45, 40e9  # for 32 experts of DeepSeek-V3 in w4a8
AGREEMENT = 0.03  # of CuPy's output error with NumPy's
GAIN = 0.9  # the most that calibration may leave of plain rounding's output error

PHASES = {
    "checking the input": (run, "prepare"),
    "reading weights": (solving, "_load_weights"),
    "reading rows": (solving, "load_rows"),
    "balancing": (solving, "balanced"),
    "Hessians": (mixtures, "inputs_of"),
    "activations": (Expert, "inner"),
    "factoring": (methods, "pose"),
    "GPTQ": (methods, "solve"),
    "ADMM": (admm, "prune"),
    "steps": (mixtures, "tune"),
    "refit": (mixtures, "_refit"),
    "restoring norms": (mixtures, "restore_norm"),
    "measuring": (solving, "_measure"),
    "packing": (solving, "_pack"),
    "compensating": (stage, "compensate_mixture"),
    "cutting and writing": (run, "_write_batch"),
}


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    inner: int
    experts: int  # in a layer
    layers: int
    top_k: int = 8
    tokens: int = 131072


DEEPSEEK = Model("DeepSeek-V3, 671B", 7168, 2048, 256, 58)
QWEN = Model("Qwen3-30B-A3B", 2048, 768, 128, 48)
SMALL = Model("small", 384, 256, 4, 1, 2, 4096)


class Result(NamedTuple):
    seconds: float
    memory: int
    error: float
    plain_error: float
    phases: dict[str, float]


class Case:
    """Some experts of one layer. Each gets its share of the tokens, as in the whole model."""

    def __init__(self, model: Model, experts: int, folder: Path) -> None:
        self.model, self.folder, self.rng = model, folder, cupy.random.default_rng(0)
        self.mixing = self._normal(64, model.hidden) / 4
        self.sizes = cupy.exp(self._normal(model.hidden) / 2)
        self.first = self._write_source(experts)
        self._write_samples(experts)

    def _normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape, dtype=np.float32)

    def _inputs(self, rows: int) -> Array:
        """Correlated channels of different sizes, as a transformer's are."""
        shared = self._normal(rows, len(self.mixing)) @ self.mixing
        return (shared + self._normal(rows, self.model.hidden)) * self.sizes

    def _write_source(self, experts: int) -> list[np.ndarray]:
        """Return the first expert's gate_up and down."""
        hidden, inner, tensors = self.model.hidden, self.model.inner, {}
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        for expert in range(experts):
            for role, (n, k) in shapes.items():
                name = f"{LAYER}.{expert}.{role}_proj.weight"
                tensors[name] = to_fp8(self._normal(n, k)).values
                scales = np.full((tiles(n), tiles(k)), 0.003 / k**0.5, np.float32)
                tensors[f"{name}_scale_inv"] = scales
        source = self.folder / "source"
        source.mkdir()
        write_safetensors(source / "model.safetensors", tensors, {"format": "pt"})
        scheme = {"quant_method": "fp8", "weight_block_size": [TILE, TILE]}
        (source / "config.json").write_text(json.dumps({"quantization_config": scheme}))
        return first_expert(source)

    def _write_samples(self, experts: int) -> None:
        model, rng, writer = self.model, np.random.default_rng(0), Writer(self.folder / "samples")
        shape = experts, 2 * model.inner, model.hidden
        writer.introduce(LAYER, Origin(shape, self.first[0][:8], "swiglu"))
        for _ in range(model.tokens // 4096):
            bits = round_mantissa(self._inputs(4096), 7).view(np.uint32) >> 16
            ids = rng.random((4096, model.experts)).argsort()[:, : model.top_k].astype(np.int32)
            weights = rng.uniform(0.5, 1.5, ids.shape).astype(np.float32) * (ids < experts)
            x = bits.astype(np.uint16).get().view(ml_dtypes.bfloat16)
            writer.add(LAYER, {"x": x, "ids": np.where(ids < experts, ids, -1), "weights": weights})
        writer.flush()

    def convert(self, format: str, device: str) -> Result:
        dest, pool = self.folder / f"{format}-{device}", cupy.get_default_memory_pool()
        calibration = Calibration(self.folder / "samples", gpus=find_gpus(device))
        prune = "calibrated" if formats.get(format).sparse else None
        options = Options(Selection(format), prune, calibration=calibration)
        pool.free_all_blocks()
        with timed_phases() as phases:
            start = time.perf_counter()
            run.convert(self.folder / "source", dest, options)
            seconds = time.perf_counter() - start
        memory = pool.total_bytes()  # the pool gives nothing back, so this is its peak
        plain = [rounded(weight, format) for weight in self.first]
        return Result(seconds, memory, self._error(first_expert(dest)), self._error(plain), phases)

    def _error(self, matrices: list[np.ndarray]) -> float:
        self.rng = cupy.random.default_rng(1)
        x = self._inputs(1024)
        got, wanted = (Expert(*map(cupy.asarray, each))(x) for each in (matrices, self.first))
        return float(np.linalg.norm((got - wanted).get()) / np.linalg.norm(wanted.get()))


def first_expert(folder: Path) -> list[np.ndarray]:
    plan = make_plan(open_source(str(folder)), Options(Selection("fp8"), requantize=True))
    stacks = {target.name: target.stack for target in plan.targets}
    return [
        np.concatenate([matrix.floats(range(tiles(matrix.shape[0]))) for matrix in matrices])
        for matrices in (stacks[f"{LAYER}.{r}_proj.weight"].experts[0] for r in ("gate_up", "down"))
    ]


def rounded(weight: np.ndarray, name: str) -> np.ndarray:
    format, bands = formats.get(name), np.split(weight, len(weight) // TILE)
    with ThreadPoolExecutor(4) as pool:
        quantized = pool.map(format.prune_and_quantize, bands)
        return np.concatenate([format.dequantize(*band) for band in quantized])


@contextmanager
def timed_phases() -> Iterator[dict[str, float]]:
    """Each phase waits for the GPU at both ends. One inside another counts as the outer one."""
    seconds: dict[str, float] = defaultdict(float)
    depth = 0

    def timed(phase: str, function: Callable) -> Callable:
        def call(*args: Any) -> Any:
            nonlocal depth
            cupy.cuda.runtime.deviceSynchronize()
            depth, start = depth + 1, time.perf_counter()
            try:
                return function(*args)
            finally:
                cupy.cuda.runtime.deviceSynchronize()
                depth -= 1
                seconds[phase] += 0 if depth else time.perf_counter() - start

        return call

    with ExitStack() as patches:
        for phase, (home, name) in PHASES.items():
            patches.enter_context(mock.patch.object(home, name, timed(phase, getattr(home, name))))
        yield seconds


@contextmanager
def case_of(model: Model, experts: int) -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as folder:
        yield Case(model, experts, Path(folder))


def compare_with_numpy() -> Iterator[str]:
    """This also makes CuPy compile most of its kernels, which it keeps on the disk."""
    with case_of(SMALL, SMALL.experts) as case:
        for format in FORMATS:
            gpu, cpu = (case.convert(format, device) for device in ("gpu", "cpu"))
            print(
                f"{format}, small: output error {gpu.error:.2%} by CuPy, {cpu.error:.2%} by NumPy, "
                f"{cpu.plain_error:.2%} plain; the first call took {gpu.seconds:.1f} s",
                flush=True,
            )
            if not abs(gpu.error / cpu.error - 1) < AGREEMENT:
                yield f"{format}: CuPy and NumPy disagree"


def measure(model: Model, format: str, experts: int) -> Iterator[str]:
    with case_of(model, experts) as case:
        result = case.convert(format, "gpu")
    layer = result.seconds * model.experts / experts
    phases = result.phases | {"the rest": result.seconds - sum(result.phases.values())}
    print(
        f"\n{model.name}, {format}: {experts} experts in {result.seconds:.1f} s and "
        f"{result.memory / 1e9:.1f} GB\n"
        f"  output error {result.error:.2%}, plain {result.plain_error:.2%}\n"
        f"  scaled to a layer of {model.experts}: {layer:.0f} s; "
        f"to {model.layers} layers: {layer * model.layers / 3600:.2f} h\n"
        f"  {', '.join(f'{phase} {s:.1f} s' for phase, s in phases.items())}",
        flush=True,
    )
    if not result.error < GAIN * result.plain_error:
        yield f"{model.name}, {format}: calibration gained too little"
    if (model, format, experts) == (DEEPSEEK, "w4a8", 32) and (
        result.seconds > TARGET_SECONDS or result.memory > TARGET_BYTES
    ):
        yield f"{model.name}, {format}: over {TARGET_SECONDS} s or {TARGET_BYTES / 1e9:.0f} GB"


def main() -> None:
    models = {"deepseek": DEEPSEEK, "qwen": QWEN}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=models, action="append")
    parser.add_argument("--format", choices=FORMATS, action="append")
    parser.add_argument("--experts", type=int, default=32, help="how many are timed in int4")
    parser.add_argument("--pruned-experts", type=int, default=8, help="and in sparse_fp8")
    options = parser.parse_args()
    print(f"{cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, CuPy {cupy.__version__}")
    misses = list(compare_with_numpy())
    for format in options.format or FORMATS:
        experts = options.pruned_experts if formats.get(format).sparse else options.experts
        for name in options.model or models:
            misses += measure(models[name], format, min(experts, models[name].experts))
    if misses:
        sys.exit("missed: " + "; ".join(misses))


if __name__ == "__main__":
    main()
