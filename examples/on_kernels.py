"""Run a model with the kernels in the place of its experts, and compare with `evaluate`.

python examples/on_kernels.py SOURCE FOLDER... --text TEXT [--device gpu]

Only the folders' experts may be packed. transformers holds the whole model and runs the rest.
"""

import json
import math
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import paddle
import torch
import transformers
import typer

import paddle_qgemm as pq
from paddle_qgemm.evaluation.architecture import find_device
from paddle_qgemm.evaluation.text import read_windows
from paddle_qgemm.storage.names import role_of

TOLERANCE = 0.005  # of the perplexity


class Experts(torch.nn.Module):
    """A `QuantMoE` that transformers can call. The tensors cross through the host."""

    def __init__(self, block: pq.QuantMoE) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        bits = x.bfloat16().view(torch.uint16)  # which Paddle takes for bfloat16
        y = self.block(*(paddle.to_tensor(each.cpu().numpy()) for each in (bits, ids, weights)))
        return torch.from_numpy(y.numpy()).view(torch.bfloat16).to(x)


def put_kernels(model: Any, folder: Path) -> None:
    weights = pq.load(folder)
    if linear := [name for name, weight in weights.items() if len(weight.shape) != 3]:
        raise typer.BadParameter(f"{linear[0]} is packed too; convert with --include experts")
    stacks = {(layer_of(name), role_of(name)): weight for name, weight in weights.items()}
    for name, module in list(model.named_modules()):
        if isinstance(module, Experts) or hasattr(module, "has_gate"):
            gate_up, down = (stacks[layer_of(name), role] for role in ("gate_up", "down"))
            model.set_submodule(name, Experts(pq.QuantMoE(gate_up, down)))


def layer_of(name: str) -> str:
    return re.findall(r"\.(\d+)\.", name)[0]


def perplexity(model: Any, windows: list[list[int]]) -> float:
    surprise = 0.0
    for window in windows:
        ids = torch.tensor([window], device=model.device)
        logits = model(ids, use_cache=False).logits[0, :-1]
        surprise += torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum").item()
    return math.exp(surprise / sum(len(window) - 1 for window in windows))


def main(
    source: str,
    folders: list[Path],
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False)],
    tokens: int = 16384,
    window: int = 512,
    device: Annotated[str, typer.Option(help="PyTorch's. Paddle uses its current one.")] = "cpu",
) -> None:
    """Print both perplexities of each folder, and fail if they are more than 0.5% apart."""
    options = f"--text={text}", f"--tokens={tokens}", f"--window={window}", f"--device={device}"
    command = [sys.executable, "-m", "paddle_qgemm.cli", "evaluate", source, *map(str, folders)]
    run = subprocess.run([*command, *options, "--json"], stdout=subprocess.PIPE)
    if run.returncode:
        raise typer.Exit(1)

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    windows = read_windows(text, tokenizer, tokens, window, mixed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.requires_grad_(False).to(find_device(device))
    print(f"The kernels run on {paddle.get_device()}.\n evaluate  kernels   apart  folder")
    gaps = []
    for folder, row in zip(folders, json.loads(run.stdout)[1:], strict=True):
        put_kernels(model, folder)
        measured = perplexity(model, windows)
        gaps.append(measured / row["perplexity"] - 1)
        print(f"{row['perplexity']:9.3f}{measured:9.3f}{gaps[-1]:+8.2%}  {folder}", flush=True)
    if not all(abs(gap) <= TOLERANCE for gap in gaps):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
