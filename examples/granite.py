"""Convert Granite 3.1 1B's experts, with and without calibration; answer, and measure perplexity.

python examples/granite.py TEXT WORK [--calibration OTHER_TEXT] [--variant NAME]...
"""

import hashlib
import json
import math
import shutil
import subprocess
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import paddle
import typer
from granite_model import Granite
from tokenizers import Tokenizer

import paddle_qgemm as pq
from paddle_qgemm.calibration.threads import usable_cores

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512  # tokens that the model sees at once
CHAT = (
    "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)
BASELINE = "block_fp8"
RECIPES = {
    BASELINE: "--format block_fp8",
    "w4a8-rounding": "--format w4a8",
    "w4a8-calibrated": "--format w4a8",
    "sparse-magnitude": "--format sparse_fp8 --prune magnitude",
    "sparse-calibrated": "--format sparse_fp8 --prune calibrated",
}
Variant = Enum("Variant", {name: name for name in RECIPES})  # type: ignore[misc]


def convert(source: str, folder: Path, options: list[str]) -> Path:
    """A folder that is finished is used again, and one that was interrupted resumes."""
    if not (folder / "qgemm.json").exists():
        command = [sys.executable, "-m", "paddle_qgemm.cli", "convert", source, str(folder)]
        if subprocess.run([*command, "--include", "experts", *options], stdout=2).returncode:
            raise typer.Exit(1)
    return folder


def read_windows(tokenizer: Tokenizer, path: Path, tokens: int | None = None) -> list[list[int]]:
    try:
        ids = tokenizer.encode(path.read_text(encoding="utf-8-sig")).ids[:tokens]
    except UnicodeDecodeError:
        raise typer.BadParameter(f"{path} is not UTF-8 text") from None
    if len(ids) < 2:
        raise typer.BadParameter(f"{path} has {len(ids)} tokens; it takes two to predict one")
    return [ids[start : start + WINDOW] for start in range(0, len(ids) - 1, WINDOW)]


def spread(windows: list[list[int]], tokens: int) -> list[list[int]]:
    """Take windows from all over the text: its start alone has only a few subjects."""
    count = min(len(windows), math.ceil(tokens / WINDOW))
    return [windows[index * len(windows) // count] for index in range(count)]


def record(model: Granite, windows: list[list[int]], folder: Path) -> None:
    """The folder gets its name last, so that an interrupted recording is not taken for whole."""
    unfinished = folder.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    with pq.record(model, unfinished, tokens=sum(map(len, windows))):
        for ids in windows:
            model(ids)
    unfinished.rename(folder)


def perplexity(model: Granite, windows: list[list[int]]) -> float:
    """Every token but a window's first is predicted from those before it in the window."""
    surprise = 0.0
    for ids in windows:
        logits, following = model.logits(model(ids[:-1])), paddle.to_tensor(ids[1:])
        surprise += paddle.nn.functional.cross_entropy(logits, following, reduction="sum").item()
    return math.exp(surprise / sum(len(ids) - 1 for ids in windows))


def answer(model: Granite, tokenizer: Tokenizer, prompt: str) -> str:
    asked = tokenizer.encode(CHAT.format(prompt)).ids
    said: list[int] = []
    while len(said) < 16 and model.config.eos_token_id not in said:
        said.append(model.logits(model(asked + said)[-1]).argmax().item())
    return tokenizer.decode(said)


def score(
    folder: Path, tokenizer: Tokenizer, windows: list[list[int]], prompt: str
) -> tuple[float, str]:
    """Return the perplexity and the answer. They take minutes, so they are kept with the model."""
    question = repr((windows, prompt, paddle.get_device(), pq.__version__))
    kept = folder / f"score-{hashlib.sha256(question.encode()).hexdigest()[:16]}.json"
    if not kept.exists():
        model = Granite(folder)
        kept.write_text(json.dumps([perplexity(model, windows), answer(model, tokenizer, prompt)]))
    return tuple(json.loads(kept.read_text()))


def main(
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Text to measure on.")],
    work: Annotated[Path, typer.Argument(help="A folder for the models and samples; reused.")],
    calibration: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Other text, to calibrate on.")
    ] = None,
    variant: Annotated[
        list[Variant] | None, typer.Option(help="Repeatable. By default, all that can run.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many to measure on.")] = 16384,
    calibration_tokens: Annotated[int, typer.Option(min=2048)] = 262144,
    device: Annotated[str, typer.Option(help="Where to calibrate: cpu or gpu.")] = "cpu",
    prompt: str = "What is the capital of France?",
    source: Annotated[str, typer.Option(help="Granite's folder, or its name on the hub.")] = MODEL,
) -> None:
    """Print each variant's perplexity on TEXT, its ratio to block_fp8's, and its answer."""
    possible = [name for name in RECIPES if calibration or not name.endswith("calibrated")]
    names = [chosen.value for chosen in variant] if variant else possible
    if lacking := [name for name in names if name not in possible]:
        raise typer.BadParameter(f"{lacking[0]} needs --calibration")
    if calibration and calibration.samefile(text):
        raise typer.BadParameter("--calibration must be another text than the one measured")

    baseline = convert(source, work / BASELINE, RECIPES[BASELINE].split())
    tokenizer = Tokenizer.from_file(str(baseline / "tokenizer.json"))
    windows = read_windows(tokenizer, text, tokens)
    print(f"{sum(map(len, windows))} tokens, on {paddle.get_device()}")
    print(f"{'experts':18}{'perplexity':>10}{'ratio':>7}  answer", flush=True)
    scores = {}
    for name in dict.fromkeys([BASELINE, *names]):
        options = RECIPES[name].split()
        if calibration and name.endswith("calibrated"):
            if not (work / "samples").exists():
                samples = spread(read_windows(tokenizer, calibration), calibration_tokens)
                record(Granite(baseline), samples, work / "samples")
            options += ["--calibration", str(work / "samples"), "--device", device]
            # Paddle sets OMP_NUM_THREADS=1, which the converter inherits, so each core needs a job.
            options += ["--jobs", str(usable_cores())]
        folder = convert(source, work / name, options)
        scores[name], said = score(folder, tokenizer, windows, prompt)
        ratio = scores[name] / scores[BASELINE]
        print(f"{name:18}{scores[name]:10.2f}{ratio:7.3f}  {said!r}", flush=True)


if __name__ == "__main__":
    typer.run(main)
