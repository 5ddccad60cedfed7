"""What a case's row in a JSON result says. It needs no GPU and no PyTorch.

A row holds the times of all its contenders from one run, so every ratio is taken inside a row.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# Every contender of this project has a name that starts with OURS.
OURS = "ours"
FAST_SUM = "ours, fast sum"
BATCH_INVARIANT = "ours, batch-invariant"
ROW_MAJOR_SCALES = "ours, row-major scales"
SGLANG_LAYOUT = "ours, SGLang's layout"
BLOCK_SCALES = "ours, 1x128 scales"  # a masked block in a format that has a scale for each row
UNQUANTIZED = "bfloat16"  # cuBLAS shows what not quantizing costs, and is no peer


def is_ours(name: str) -> bool:
    return name.startswith(OURS)


def is_peer(name: str) -> bool:
    return not is_ours(name) and name != UNQUANTIZED


def best_peer(row: Row) -> str | None:
    return min(filter(is_peer, row["us"]), key=row["us"].get, default=None)


def time_ratio(row: Row, name: str | None, other: str) -> float | None:
    us = row["us"]
    return us[name] / us[other] if name in us and other in us else None


def speed_up(row: Row, name: str = OURS) -> float | None:
    return time_ratio(row, best_peer(row), name)


def share_of_limit(row: Row, name: str | None = OURS) -> float | None:
    """The limit is an H100's, and says nothing of another card."""
    known = name in row["us"] and "H100" in row["gpu"]
    return row["limit_us"] / row["us"][name] if known else None


def save(path: Path, rows: Iterable[Row]) -> None:
    """One row on each line."""
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
