"""A block's time against its tokens: a panel for each format, and a line for each model."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from .cases import MODELS, TOKENS, BlockCase
from .results import OURS, Row, best_peer


def draw_panel(axes: Axes, format: str, rows: dict[str, Row]) -> None:
    for color, model in enumerate(MODELS):
        line = {t: row for t in TOKENS if (row := rows.get(str(BlockCase(format, model, t))))}
        ours = [row["us"][OURS] for row in line.values()]
        peer = [row["us"][best_peer(row)] for row in line.values()]
        axes.loglog(list(line), ours, "o-", color=f"C{color}", markersize=4, label=model)
        axes.loglog(list(line), peer, "x--", color=f"C{color}", markersize=5, linewidth=1)
    axes.set_xticks(TOKENS, list(map(str, TOKENS)))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.set(title=format, xlabel="tokens", ylabel="µs")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def plot(rows: list[Row], path: Path) -> None:
    formats = dict.fromkeys(row["format"] for row in rows)
    height = max((len(formats) + 1) // 2, 1)
    figure = Figure(figsize=(11, 4 * height), layout="constrained")
    figure.suptitle("paddle-qgemm (solid) and the best peer of each case (dashed)")
    for place, format in enumerate(formats, 1):
        draw_panel(figure.add_subplot(height, 2, place), format, {r["case"]: r for r in rows})
    figure.savefig(path, dpi=100)
