"""`paddle-qgemm evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from . import running
from .progress import showing_progress
from .reports import AsJson
from .terminal import printable, say

TOKENS = 16384
_HEADERS = "Model", "Formats", "Size", "Perplexity", "Change", "KL", "Same top token"


def evaluate(
    source: Annotated[str, typer.Argument(help="Any source that convert reads.")],
    dests: Annotated[
        list[str],
        typer.Argument(metavar="DEST...", help="Converted folders, or other checkpoints of it."),
    ],
    text: Annotated[
        Path, typer.Option(help="Plain text, or JSON Lines with `text` or `messages`.")
    ],
    tokens: Annotated[
        int | None, running.tokens_option("take from the text's start", TOKENS)
    ] = None,
    window: running.WindowSize = None,
    device: running.Device = "cpu",
    trust_remote_code: running.TrustRemoteCode = False,
    layout: running.GivenLayout = None,
    qkv_order: running.GivenOrder = None,
    as_json: AsJson = False,
) -> None:
    """Measure what each folder costs: perplexity, and KL and top token against the source.

    \b
    Activations are rounded as each format's kernels round them. It holds one
    layer's weights at a time, and needs the extra `transformers`.
      paddle-qgemm evaluate MODEL model-fp8 model-int4 --text other.txt
    """
    from ..evaluation import scoring
    from ..evaluation.workload import RunOptions, Workload

    orders = layout and layout.value, qkv_order and qkv_order.value
    options = RunOptions(tokens, window, device, trust_remote_code, *orders)
    with running.memory_errors():
        work = Workload(source, text, options, TOKENS, mixed=False)
        models = [work.source, *map(work.open, dests)]
        for other in models[1:]:
            scoring.check_same_model(work.source, other)
        for note in work.notes:
            say("warning", note)
        steps = work.source.depth + 1  # the head counts as a layer
        with showing_progress(len(models) * work.tokens * steps) as advance:
            rows = list(scoring.score(models, work.batches, advance))
    typer.echo(json.dumps(rows, indent=2) if as_json else _table(rows))


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [_HEADERS, *(_cells(row, rows[0]["perplexity"]) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(f"{c:{side}{w}}" for c, side, w in zip(line, "<<>>>>>", widths, strict=True))
        for line in lines
    )


def _cells(row: dict[str, Any], baseline: float) -> tuple[str, ...]:
    return (
        printable(row["name"]),
        ", ".join(row["formats"]) or "unquantized",
        decimal(row["bytes"]),
        f"{row['perplexity']:.3f}",
        f"{row['perplexity'] / baseline - 1:+.1%}",
        f"{row['kl']:.4f}",
        f"{row['same_top_token']:.1%}",
    )
