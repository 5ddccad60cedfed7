"""Quantize SmolLM2-135M-Instruct in PaddleFormers, let it answer, and measure its perplexity.

python examples/smollm2.py TEXT [--calibration OTHER_TEXT] [--variant NAME]...
"""

import logging
import math
import shutil
import tempfile
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import paddle
import typer
from huggingface_hub import snapshot_download
from paddleformers.transformers import AutoModelForCausalLM, AutoTokenizer

import paddle_qgemm as pq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512  # tokens that the model sees at once


class Recipe(NamedTuple):
    format: str | None
    prune: str | None = None
    calibrated: bool = False


RECIPES = {
    "unquantized": Recipe(None),
    "fp8": Recipe("fp8"),
    "block_fp8": Recipe("block_fp8"),
    "w4a8-rounding": Recipe("w4a8"),
    "w4a8-gptq": Recipe("w4a8", calibrated=True),
    "sparse-magnitude": Recipe("sparse_fp8", "magnitude"),
    "sparse-wanda": Recipe("sparse_fp8", "wanda", calibrated=True),
    "sparse-sparsegpt": Recipe("sparse_fp8", "sparsegpt", calibrated=True),
}
Variant = Enum("Variant", {name: name for name in RECIPES})  # type: ignore[misc]


def load_model(folder: str) -> paddle.nn.Layer:
    with tempfile.TemporaryDirectory() as scratch:  # PaddleFormers writes into the model's folder
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        model = AutoModelForCausalLM.from_pretrained(scratch, dtype="float32", convert_from_hf=True)
    model.config.fuse_rms_norm = False  # the fused operator is missing from the CPU wheel
    model.eval()
    return model


def read_windows(tokenizer: Any, path: Path, tokens: int) -> list[paddle.Tensor]:
    """Cut the start of a text into windows of shape [1, WINDOW]; the last may be shorter."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise typer.BadParameter(f"{path} is not UTF-8 text") from None
    ids = tokenizer(text, verbose=False)["input_ids"][:tokens]
    if len(ids) < 2:
        raise typer.BadParameter(f"{path} has {len(ids)} tokens; it takes two to predict one")
    starts = range(0, len(ids) - 1, WINDOW)
    return [paddle.to_tensor([ids[start : start + WINDOW]]) for start in starts]


def perplexity(model: paddle.nn.Layer, windows: list[paddle.Tensor]) -> float:
    """Every token but a window's first is predicted from those before it in the window."""
    surprise = 0.0
    for ids in windows:
        logits = model(ids, return_dict=True).logits[0, :-1]
        surprise += paddle.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum").item()
    return math.exp(surprise / sum(ids.shape[1] - 1 for ids in windows))


def answer(model: paddle.nn.Layer, tokenizer: Any, prompt: str) -> str:
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    ids = paddle.to_tensor([tokenizer(chat)["input_ids"]])
    generated, _ = model.generate(ids, max_new_tokens=24, decode_strategy="greedy_search")
    return tokenizer.decode(generated[0].tolist(), skip_special_tokens=True)


def main(
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Text to measure on.")],
    calibration: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Other text, to calibrate on.")
    ] = None,
    variant: Annotated[
        list[Variant] | None, typer.Option(help="Repeatable. By default, all that can run.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many to take of each text.")] = 16384,
    prompt: str = "What is the capital of France?",
) -> None:
    """Print each variant's perplexity on TEXT and its answer to the prompt."""
    possible = [name for name, recipe in RECIPES.items() if calibration or not recipe.calibrated]
    names = [chosen.value for chosen in variant] if variant else possible
    if lacking := [name for name in names if name not in possible]:
        raise typer.BadParameter(f"{lacking[0]} needs --calibration")
    if calibration and calibration.samefile(text):
        raise typer.BadParameter("--calibration must be another text than the one measured")

    logging.disable(logging.INFO)
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    windows = read_windows(tokenizer, text, tokens)
    samples = read_windows(tokenizer, calibration, tokens) if calibration else None
    print(f"{sum(ids.shape[1] for ids in windows)} tokens, on {paddle.get_device()}")
    print(f"{'variant':18}{'perplexity':>10}  answer", flush=True)
    for name in names:
        model = load_model(folder)
        format, prune, calibrated = RECIPES[name]
        if format:
            pq.quantize_model(
                model, format, prune=prune, calibration=samples if calibrated else None
            )
        with paddle.no_grad():
            said = answer(model, tokenizer, prompt)
            print(f"{name:18}{perplexity(model, windows):10.2f}  {said!r}", flush=True)


if __name__ == "__main__":
    typer.run(main)
