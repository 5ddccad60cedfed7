"""Reads a comparison's JSON and sums it up. Needs no GPU and no PyTorch."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from paddle_qgemm.cli.measure import method

from .cases import Case


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    us: dict[str, float]  # by contender; this project's have names that start with "ours"
    limit_us: float
    failed: dict[str, str]

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Result":
        case = Case.parse(row["case"])
        limit = method.limit_us(case.format, row["bytes"], row["flop"])
        return cls(case, row["us"], limit, row.get("failed", {}))

    @property
    def best_peer(self) -> str | None:
        peers = (name for name in self.us if not name.startswith("ours"))
        return min(peers, key=self.us.__getitem__, default=None)

    def share_of_limit(self, name: str | None) -> float | None:
        return self.limit_us / self.us[name] if name in self.us else None

    def time_ratio(self, name: str | None, other: str) -> float | None:
        return self.us[name] / self.us[other] if name in self.us and other in self.us else None

    @property
    def speed_up(self) -> float | None:
        return self.time_ratio(self.best_peer, "ours")


def load(path: Path) -> tuple[str, list[Result]]:
    """Returns the GPU's name and the results."""
    stored = json.loads(path.read_text())
    return stored["gpu"], [Result.of(row) for row in stored["rows"]]


def group(results: Iterable[Result], key: Callable[[Case], Any]) -> dict[Any, list[Result]]:
    groups: dict[Any, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result.case), []).append(result)
    return groups


def by_regime(results: Iterable[Result]) -> dict[tuple[str, str], list[Result]]:
    return group(results, lambda case: (case.family, case.regime))
