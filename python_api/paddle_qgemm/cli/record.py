"""`paddle-qgemm record`."""

from pathlib import Path
from typing import Annotated

import typer

from ..storage.names import some
from ..storage.samples import TOKENS, Writer, check_unused
from . import running
from .interrupts import advising
from .progress import showing_progress
from .terminal import printable, say


def record(
    model: Annotated[str, typer.Argument(help="Any source that convert reads.")],
    text: Annotated[
        Path, typer.Argument(help="Plain text, or JSON Lines with `text` or `messages`.")
    ],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Record only these layers.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave these layers out.")
    ] = None,
    tokens: Annotated[
        int | None, running.tokens_option("draw from all over the text", TOKENS)
    ] = None,
    window: running.WindowSize = None,
    device: running.Device = "cpu",
    trust_remote_code: running.TrustRemoteCode = False,
    layout: running.GivenLayout = None,
    qkv_order: running.GivenOrder = None,
) -> None:
    """Run a model on a text, and write the layers' inputs for convert --calibration.

    \b
    It holds one layer's weights at a time, and needs the extra `transformers`.
      paddle-qgemm record MODEL text.txt samples --include experts
      paddle-qgemm convert MODEL out --format w4a8 --include experts --calibration samples
    """
    check_unused(folder)  # before a download that may take hours

    from ..evaluation import recording
    from ..evaluation.workload import RunOptions, Workload

    orders = layout and layout.value, qkv_order and qkv_order.value
    options = RunOptions(tokens, window, device, trust_remote_code, *orders)
    with running.memory_errors():
        work = Workload(model, text, options, TOKENS, mixed=True)
        taps = recording.choose(work.source, include or (), exclude or ())
        recording.check_size(taps, work.tokens, folder)
        for note in work.notes:
            say("warning", note)
        total = work.tokens * work.source.depth
        with (
            advising("the recording is unfinished, so delete it and record again"),
            Writer(folder) as writer,
            showing_progress(total) as advance,
        ):
            called = recording.record(work.source, taps, work.batches, writer, advance)
    if idle := {tap.name for tap in taps} - called:
        say("warning", f"never called, and so not recorded: {some(idle)}")
    place = printable(str(folder))
    typer.echo(f"Recorded {work.tokens:,} tokens in {len(called)} layers, into {place}.")
