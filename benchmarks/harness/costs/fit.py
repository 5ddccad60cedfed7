"""Fits the cost model's constants to timed plans. The library itself evaluates the model."""

import ctypes
import itertools
from collections import Counter
from string import Template
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from build_support.c_interface import Library, Refusal, members, structure

from .problems import arguments, is_layer

MACHINE, VARIANT = members("machine_cost", "double"), members("variant_cost", "double")
LAUNCH_NS = 2500  # a first guess at what every launch costs, which the model leaves out

# The model only has to rank one problem's plans, so an error that they share counts for less.
SHARED_ERROR = 0.2
CLOSENESS = 4  # a plan counts by this power of the fastest time over its own
STEP = 1e-5  # of a logarithm, for the slopes
OUTLIER = 0.03  # errors beyond this count linearly, so that a few bad times do not steer the fit
PRIOR = 0.03  # a constant that the times say nothing about stays where it is

SOURCE = Template("""\
// Written by benchmarks/fit_costs.py, from timed plans.
#include "gemm/plan/fitted_costs.h"

namespace qgemm {

const qgemm_machine_cost kMachineCost = {
$machine
};

const std::map<std::string, qgemm_variant_cost>& variant_costs() {
  // clang-format off
  static const std::map<std::string, qgemm_variant_cost> costs = {
$variants
  };
  // clang-format on
  return costs;
}

}  // namespace qgemm
""")


class Constants:
    """A vector of the machine's constants, then each block cost, then the cost of a launch.

    Variants whose fitted block costs are equal share one constant, and do so here too.
    """

    def __init__(self, library: Library) -> None:
        machine, block = structure("machine_cost"), structure("variant_cost")
        sharers: dict[tuple[float, ...], list[str]] = {}
        for name in library.variant_names:
            library.call("fitted_costs", name.encode(), machine, block)
            sharers.setdefault(tuple(getattr(block, each) for each in VARIANT), []).append(name)
        self.groups = list(sharers.values())
        self.group_of = {name: i for i, names in enumerate(self.groups) for name in names}
        machine_values = [getattr(machine, each) for each in MACHINE]
        self.fitted = np.array([*machine_values, *itertools.chain(*sharers), LAUNCH_NS])

    def split(self, values: np.ndarray) -> tuple[dict[str, float], list[dict[str, float]]]:
        machine, blocks = (
            values[: len(MACHINE)],
            values[len(MACHINE) : -1].reshape(-1, len(VARIANT)),
        )
        named_blocks = [dict(zip(VARIANT, block, strict=True)) for block in blocks]
        return dict(zip(MACHINE, machine, strict=True)), named_blocks

    def as_cpp(self, values: np.ndarray) -> str:
        def number(value: float) -> str:
            return np.format_float_positional(value, 3, fractional=False, trim="-")

        machine, blocks = self.split(values)
        rows = []
        for names, block in zip(self.groups, blocks, strict=True):
            cost = ", ".join(f".{name} = {number(value)}" for name, value in block.items())
            # A kernel that one format borrows "as" another has its costs under the lender's name.
            key = next(name for name in names if " as " not in name)
            rows.append(f'      {{"{key}", {{{cost}}}}},')
        members = (f"    .{name} = {number(value)}," for name, value in machine.items())
        return SOURCE.substitute(machine="\n".join(members), variants="\n".join(rows))


class Regret(NamedTuple):
    """The time of the plan that the model picks, over that of the fastest plan."""

    mean: float  # geometric, over the problems
    worst: float


class Timings:
    """The timed plans of some problems, as benchmarks.time_plans writes them."""

    def __init__(self, library: Library, problems: list[dict[str, Any]], sms: int) -> None:
        self.constants = Constants(library)
        self._estimate, self._plans = library.function("estimate"), []
        for problem in problems:
            args = arguments(problem["sizes"]), is_layer(problem["sizes"]), sms
            for each in problem["plans"]:
                if (name := each["variant"]) not in self.constants.group_of:
                    raise Refusal(f"this build has no variant '{name}', so time the plans again")
                plan = structure("plan", row_spacing=each["row_spacing"], splits=each["splits"])
                plan.variant = name.encode()
                self._plans.append((args, plan, self.constants.group_of[name]))
        self.measured = 1000 * np.array([plan["us"] for p in problems for plan in p["plans"]])
        self._counts = np.array([len(problem["plans"]) for problem in problems])
        self._starts = np.cumsum(self._counts) - self._counts
        self._best = np.minimum.reduceat(self.measured, self._starts)

    def estimates(self, values: np.ndarray) -> np.ndarray:
        """Each plan's nanoseconds under these constants."""
        machine_members, block_members = self.constants.split(values)
        machine = structure("machine_cost", **machine_members)
        blocks = [structure("variant_cost", **each) for each in block_members]
        result, times = ctypes.c_double(), []
        for args, plan, group in self._plans:
            if message := self._estimate(*args, plan, machine, blocks[group], result):
                raise Refusal(f"{message.decode()}, so time the plans again with this build")
            times.append(result.value)
        return np.array(times) + values[-1]

    def regret(self, values: np.ndarray) -> Regret:
        by_problem = np.split(self.estimates(values), self._starts[1:])
        picked = self._starts + [estimates.argmin() for estimates in by_problem]
        ratios = self.measured[picked] / self._best
        return Regret(float(np.exp(np.log(ratios).mean())), float(ratios.max()))

    def _closeness(self, times: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(times, self._starts).repeat(self._counts) / times

    @property
    def has_every_variant(self) -> bool:
        return len({group for *_, group in self._plans}) == len(self.constants.groups)

    def fit(self) -> np.ndarray:
        """Searches the logarithms of the constants, which keeps them positive and of one scale.

        Variants that were not timed go with the machine's constants as they are. Of those, only
        the memory's rate may then move, since the GPU may be another.
        """
        start = self.constants.fitted
        free = range(len(MACHINE)) if self.has_every_variant else [MACHINE.index("memory_rate")]
        # A slow plan matters too if the model takes it for a fast one.
        closeness = np.maximum(*map(self._closeness, (self.measured, self.estimates(start))))
        weights = (closeness**CLOSENESS)[:, None]
        totals = np.add.reduceat(weights, self._starts)

        def errors(steps: np.ndarray) -> np.ndarray:
            # A trial step may overdo the overlaps, and so make a time negative.
            return np.log(self.estimates(start * np.exp(steps)).clip(min=1) / self.measured)

        def weighted(columns: np.ndarray) -> np.ndarray:
            shared = np.add.reduceat(weights * columns, self._starts) / totals
            return weights * (columns - (1 - SHARED_ERROR) * shared.repeat(self._counts, axis=0))

        def residuals(steps: np.ndarray) -> np.ndarray:
            return np.concatenate([weighted(errors(steps)[:, None])[:, 0], PRIOR * steps])

        def jacobian(steps: np.ndarray) -> np.ndarray:
            # A plan depends on one variant's constants, so all variants can take a step at once.
            here, slopes = errors(steps), np.zeros((len(self.measured), len(steps)))
            plans = np.arange(len(here))
            own = len(MACHINE) + len(VARIANT) * np.array([group for *_, group in self._plans])
            for columns in (*free, -1, *(own + i for i in range(len(VARIANT)))):
                moved = steps.copy()
                moved[columns] += STEP
                slopes[plans, columns] = (errors(moved) - here) / STEP
            return np.concatenate([weighted(slopes), PRIOR * np.eye(len(steps))])

        found = least_squares(
            residuals,
            np.zeros(len(start)),
            jacobian,
            bounds=(-4, 4),
            loss="soft_l1",
            f_scale=OUTLIER,
            ftol=1e-4,
        )
        return start * np.exp(found.x)


def hold_out(problems: list[Any], one_in: int) -> tuple[list[Any], list[Any]]:
    """The problems to fit, and those to judge by. The two share no weight."""

    def weight(problem: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(problem["sizes"][name] for name in ("format", "fast_sum", "experts", "n", "k"))

    parts: tuple[list[Any], list[Any]] = [], []
    seen: Counter[tuple[Any, ...]] = Counter()  # the weights of each kind
    for key, same in itertools.groupby(problems, weight):
        seen[key[:2]] += 1
        parts[seen[key[:2]] % one_in == 2].extend(same)
    return parts
