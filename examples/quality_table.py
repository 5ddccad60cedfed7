"""Convert a model's experts to every format, with and without calibration, and evaluate them all.

python examples/quality_table.py SOURCE WORK --text TEXT [--calibration OTHER_TEXT] [--device gpu]

It only runs `paddle-qgemm record`, `convert` and `evaluate`, and prints each command.
"""

import json
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from safetensors.numpy import save_file

from paddle_qgemm import formats
from paddle_qgemm.evaluation.stored import open_model
from paddle_qgemm.storage.selection import matches

SOLVED = ("w4a8", "w4a16", "w4a16_g64", "w4a16_g32", "sparse_fp8")
WINT4 = "wint4"


def run(*arguments: object) -> str:
    words = list(map(str, arguments))
    typer.echo(f"paddle-qgemm {shlex.join(words)}", err=True)
    command = [sys.executable, "-m", "paddle_qgemm.cli", *words]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise typer.Exit(1)
    return result.stdout


def write_wint4(source: str, folder: Path) -> None:
    """Round as FastDeploy does while it loads: each channel of an expert by its amax / 7.

    The result is an int4 checkpoint in compressed-tensors' layout, which `evaluate` reads.
    """
    model = open_model(source)
    tensors = {name: tensor.read() for name, tensor in model.source.tensors.items()}
    for name, weight in model.source.weights.items():
        if not matches(name, "experts"):
            tensors |= {tensor.name: tensor.read() for tensor in weight.originals}
            continue
        floats = model.tensors[name].read()
        if model.tensors[name].layout != "nk":
            raise typer.BadParameter(f"{WINT4} is for experts that lie as [N, K], unlike {name}")
        scales = np.abs(floats).max(axis=-1, keepdims=True).clip(min=1e-30) / 7
        codes = (np.rint(floats / scales) + 8).astype(np.uint8)
        tensors[f"{name}_packed"] = (codes[..., ::2] | codes[..., 1::2] << 4).view(np.int32)
        tensors[f"{name}_scale"] = scales
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "channel"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"experts": {"targets": ["Linear"], "weights": weights}},
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.source.config.fields | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def main(
    source: str,
    work: Annotated[Path, typer.Argument(help="A folder for the models and samples; reused.")],
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="Text to measure on.")],
    calibration: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Other text, to calibrate on.")
    ] = None,
    row: Annotated[
        list[str] | None, typer.Option(help="Repeatable, as w4a16-calibrated. By default, all.")
    ] = None,
    tokens: Annotated[int, typer.Option(help="How many to measure on.")] = 16384,
    calibration_tokens: int = 262144,
    window: int = 512,
    device: Annotated[str, typer.Option(help="Where to record, calibrate and evaluate.")] = "cpu",
    at_once: Annotated[int, typer.Option(min=1, help="How many conversions run together.")] = 1,
) -> None:
    """Print a table in Markdown, and write its figures to WORK/table.json. Run again to resume."""
    solved = [f"{name}-calibrated" for name in SOLVED if calibration and name in formats.NAMES]
    possible = [WINT4, *sorted([*formats.NAMES, *solved])]
    if unknown := [name for name in row or () if name not in possible]:
        raise typer.BadParameter(f"{unknown[0]} is none of {', '.join(possible)}")
    if calibration and calibration.samefile(text):
        raise typer.BadParameter("--calibration must be another text than the one measured")
    names, samples = row or possible, work / "samples"
    running = f"--window={window}", f"--device={device}"

    def convert(name: str) -> None:
        format, _, is_solved = name.partition("-")
        if name == WINT4:
            if not (work / name / "config.json").exists():
                write_wint4(source, work / name)
        elif not (work / name / "qgemm.json").exists():
            options = [f"--format={format}", "--include=experts"]
            if formats.get(format).sparse:
                options.append(f"--prune={'calibrated' if is_solved else 'magnitude'}")
            if is_solved:
                options += [f"--calibration={samples}", f"--device={device}"]
            run("convert", source, work / name, *options)

    work.mkdir(parents=True, exist_ok=True)
    if set(names) & set(solved) and not samples.exists():
        unfinished = samples.with_suffix(".unfinished")  # it would have too few layers
        shutil.rmtree(unfinished, ignore_errors=True)
        options = "--include=experts", f"--tokens={calibration_tokens}", *running
        run("record", source, calibration, unfinished, *options)
        unfinished.rename(samples)
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(convert, sorted(names, key=lambda name: name not in solved)))
    options = f"--text={text}", f"--tokens={tokens}", *running
    report = run("evaluate", source, *(work / name for name in names), *options, "--json")
    (work / "table.json").write_text(report)

    rows = json.loads(report)
    print(
        "| Experts | Size | Perplexity | Change | KL | Same top token |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, each in zip(["not quantized", *names], rows, strict=True):
        change = each["perplexity"] / rows[0]["perplexity"] - 1
        print(
            f"| {name} | {each['bytes'] / 1e9:.2f} GB | {each['perplexity']:.3f} | {change:+.1%} "
            f"| {each['kl']:.4f} | {each['same_top_token']:.1%} |"
        )


if __name__ == "__main__":
    typer.run(main)
