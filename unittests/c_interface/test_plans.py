"""The plans that the cost model picks. A refit may change these, but nothing else should.

To update plans.csv: `PYTHONPATH=.:unittests python unittests/c_interface/test_plans.py`
"""

import csv
from pathlib import Path

import pytest

from build_support.c_interface import enumerator, structure
from support.c_interface import library, needs_every_tile, needs_kernels

pytestmark = [pytest.mark.host, needs_kernels]

MULTIPROCESSORS = 132, 114, 78  # an H100 SXM, an H100 PCIe and an H20
MEMBERS = "experts", "rows", "n", "k", "expected_rows", "fast_sum"

TABLE = Path(__file__).with_name("plans.csv")
LINES = list(csv.DictReader(TABLE.read_text().splitlines()))
every_line = pytest.mark.parametrize(
    "line", LINES, ids=lambda line: "-".join(line[key] for key in ("format", "grouping", *MEMBERS))
)


def arguments(line, **options):
    named = {member: enumerator(line[member]) for member in ("format", "grouping")}
    sizes = {member: int(line[member]) for member in MEMBERS}
    return structure("matmul_args", **named, **sizes, **options)


def with_chosen_plans(line):
    """A plan is its kernel, and the number of ways that it splits K."""
    plans = {sms: library().list_plans(arguments(line), sms)[0] for sms in MULTIPROCESSORS}
    return line | {f"{sms} SMs": f"{p.variant.decode()} / {p.splits}" for sms, p in plans.items()}


@needs_every_tile
@every_line
def test_a_shapes_plan(line):
    assert with_chosen_plans(line) == line


@every_line
def test_a_batch_invariant_gemm_never_splits_k(line):
    plans = library().list_plans(arguments(line, batch_invariant=True), 132)
    assert {plan.splits for plan in plans} == {1}


if __name__ == "__main__":
    lines = [with_chosen_plans(line) for line in LINES]
    with TABLE.open("w") as file:
        writer = csv.DictWriter(file, lines[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(lines)
