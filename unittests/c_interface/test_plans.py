"""The plans that the cost model picks. A refit may change these, but nothing else should.

To update plans.csv: `PYTHONPATH=.:unittests python unittests/c_interface/test_plans.py`
"""

import csv
import itertools
from pathlib import Path

import pytest

from build_support.c_interface import enumerator, steps_of, structure
from support.c_interface import library, needs_every_tile, needs_kernels
from support.problems import FORMATS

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


def block(format, tokens, experts, hidden, inner, total_experts=0):
    weight = structure("projection", format=enumerator(format))
    sizes = {"tokens": tokens, "top_k": 8, "hidden": hidden, "inner": inner, "experts": experts}
    return structure("moe_args", **sizes, total_experts=total_experts, gate_up=weight, down=weight)


def block_plan(*sizes, **named):
    return library().complete_moe_plan(block(*sizes, **named), 132)


@pytest.mark.parametrize("format", ["w4a16", "nvfp4"])
def test_a_block_whose_ids_are_mostly_foreign_splits_k_for_its_few_experts(format):
    """Of 72 slots, 9 stay here. Their 36 tiles would leave most SMs idle."""
    assert block_plan(format, 9, 256, 7168, 256).gate_up.splits == 1
    assert block_plan(format, 9, 256, 7168, 256, total_experts=2048).gate_up.splits > 1


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("experts", [1, 2, 256])
def test_a_block_has_a_plan_however_small_its_share_of_the_rows(format, experts):
    for tokens, total_experts in itertools.product((1, 9, 300), (256, 4096, 2**31 - 1)):
        plan = block_plan(format, tokens, experts, 1024, 512, total_experts)
        assert min(plan.gate_up.row_spacing, plan.down.row_spacing) > 0


@pytest.mark.parametrize(
    ("format", "most_tokens"),
    [("sparse_fp8", 8), ("fp8", 8), ("w8a16", 8), ("w4a8", 4), ("mxfp4", 4), ("nvfp4", 4)],
)
def test_four_bit_experts_go_by_slot_for_fewer_tokens(format, most_tokens):
    plans = {tokens: block_plan(format, tokens, 128, 2048, 768) for tokens in range(1, 10)}
    by_slot = [tokens for tokens, plan in plans.items() if steps_of(plan) == "by_slot"]
    assert by_slot == list(range(1, most_tokens + 1))


@pytest.mark.parametrize(("format", "most_tokens"), [("fp8", 26), ("w4a16", 12)])
def test_a_block_whose_ids_are_mostly_foreign_goes_by_slot_for_more_tokens(format, most_tokens):
    plans = {tokens: block_plan(format, tokens, 16, 2048, 768, 128) for tokens in range(1, 40)}
    by_slot = [tokens for tokens, plan in plans.items() if steps_of(plan) == "by_slot"]
    assert by_slot == list(range(1, most_tokens + 1))


@pytest.mark.parametrize("format", FORMATS)
def test_a_blocks_workspace_serves_every_smaller_batch(format):
    batches = (block(format, tokens, 32, 7168, 2048) for tokens in range(1, 80))
    sizes = [library().moe_workspace_bytes(args) for args in batches]
    assert sizes == sorted(sizes)


if __name__ == "__main__":
    lines = [with_chosen_plans(line) for line in LINES]
    with TABLE.open("w") as file:
        writer = csv.DictWriter(file, lines[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(lines)
