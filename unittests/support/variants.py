"""The plans that force each compiled kernel. Finding them needs no GPU."""

import ctypes
import itertools

from build_support.c_interface import Refusal, combinations_of_choices, describe, members, structure

from .c_interface import library, sizes_of
from .driver import NoGpu
from .problems import SGLANG, SUMS, Case

# Each has kernels of its own: (format, promote).
FAMILIES = [*SUMS, (SGLANG, True)]

LONGER_THAN_ANY_RING = 17  # blocks of K
SPLITS = range(1, 9)
SPACINGS = range(16, 257, 16)
EVERY_HEIGHT = tuple(range(9, 266, 16))  # rows of groups; each height has a main loop of its own

# Large enough to have its row-major scales transposed, and ragged in rows and in K blocks.
WORTH_SCRATCH = Case("block_fp8", "dense", (2051,), n=4104, k=3600)


def plan(variant, row_spacing=0, splits=0, max_sms=0):
    cuts = {"row_spacing": row_spacing, "splits": splits, "max_sms": max_sms}
    return structure("plan", variant=variant.encode(), **cuts)


def ragged_case(family, grouping, sizes, k_blocks, n=328, **options):
    """Ragged in every direction that the format allows, with more channels than any tile."""
    format, promote = family
    if format == SGLANG:
        return Case(format, "offsets", sizes, n, 128 * k_blocks, **options)
    k = 128 * k_blocks - 24
    return Case(format, grouping, sizes, n, k, bias="expert", promote=promote, **options)


def allows(case, plan, multiprocessors=NoGpu.multiprocessors):
    machine, block = structure("machine_cost"), structure("variant_cost")
    library().call("fitted_costs", plan.variant, machine, block)
    try:
        arguments = sizes_of(case), multiprocessors, plan, machine, block, ctypes.c_double()
        library().call("estimate", *arguments)
    except Refusal as refusal:
        assert "no kernel fits" in str(refusal)
        return False
    return True


def names(family):
    """The kernels that a plain GEMM of this family can be forced to."""
    case = ragged_case(family, "offsets", (45,), 4)
    return [name for name in library().variant_names if allows(case, plan(name))]


def at_each_spacing(case, name, multiprocessors=NoGpu.multiprocessors):
    """Unsplit. One spacing is no multiple of 16, so that its tiles are of two heights."""
    plans = (plan(name, spacing, 1) for spacing in (*SPACINGS, 40))
    return [each for each in plans if allows(case, each, multiprocessors)]


def at_each_split(case, name, multiprocessors=NoGpu.multiprocessors):
    """Each with the shortest tile and the tallest that it allows."""
    found = []
    for splits in SPLITS:
        plans = (plan(name, spacing, splits) for spacing in SPACINGS)
        allowed = [each for each in plans if allows(case, each, multiprocessors)]
        found += allowed[:1] + allowed[1:][-1:]
    return found


def in_block(block, spacings=(0,), splits=(0,)):
    """Each combination of choices, with either GEMM forced to each kernel that it can take."""
    found = {}
    for given in combinations_of_choices():
        for gemm, name, spacing, split in itertools.product(
            members("moe_plan", "qgemm_plan"), library().variant_names, spacings, splits
        ):
            try:
                complete = block.complete_plan(**given, **{gemm: plan(name, spacing, split)})
            except Refusal:
                continue
            assert getattr(complete, gemm).variant == name.encode()
            found[describe(complete)] = complete
    return list(found.values())


def run_each(problem, plans):
    """Checks a Gemm or a Block under every plan, and then fails with all that were wrong."""
    __tracebackhide__ = True
    assert plans
    failures = []
    for each in plans:
        try:
            problem.run_and_check(each)
        except AssertionError as failure:
            failures.append(f"{describe(each)}: {failure}")
        except Exception as fault:
            raise RuntimeError("\n".join([f"under {describe(each)}", *failures[:10]])) from fault
    assert not failures, "\n".join([f"{len(failures)} of {len(plans)} plans:", *failures[:10]])
