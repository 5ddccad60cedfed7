"""The plans that force each compiled kernel. Finding them needs no GPU."""

import contextlib
import ctypes
import itertools
from dataclasses import replace

from build_support.c_interface import Refusal, combinations_of_choices, describe, members, structure

from . import problems
from .c_blocks import BlockCase
from .c_interface import library, sizes_of
from .c_linear import Linear
from .driver import NoGpu
from .numbers import BF16, FP16
from .problems import FP8_FORMATS, SGLANG, Case

FAMILIES = [*problems.FAMILIES, Case(SGLANG)]
FEW_ROWS_FAMILIES = [
    family for family in problems.FAMILIES if family.promote and family.format != "sparse_fp8"
]
# The kernels of a layer that multiply its input as it is, in a format that would quantize it.
UNQUANTIZED_FAMILIES = [Case(each, x_dtype=dtype) for each in FP8_FORMATS for dtype in (BF16, FP16)]

LONGER_THAN_ANY_RING = 17  # blocks of K
SPLITS = range(1, 9)
SPACINGS = range(16, 257, 16)
EVERY_HEIGHT = tuple(range(9, 266, 16))  # rows of groups; each height has a main loop of its own

# sparse_fp8 has a kernel for such a K alone.
VERY_LONG = Case("sparse_fp8", "offsets", (261, 3), n=136, k=2**16 + 104, bias="expert")

# Large enough to have its row-major scales transposed, and ragged in rows and in K blocks.
WORTH_SCRATCH = Case("block_fp8", "dense", (2051,), n=4104, k=3600)


def plan(variant, row_spacing=0, splits=0, max_sms=0):
    cuts = {"row_spacing": row_spacing, "splits": splits, "max_sms": max_sms}
    return structure("plan", variant=variant.encode(), **cuts)


def ragged_case(family, grouping, sizes, k_blocks, n=328, **options):
    """Ragged in every direction that the format allows, with more channels than any tile."""
    case = replace(family, sizes=sizes, n=n, **options)
    if case.format == SGLANG:
        return replace(case, grouping="offsets", k=128 * k_blocks)
    return replace(case, grouping=grouping, k=128 * k_blocks - 24, bias="expert")


def few_rows_case(family, rows, k_blocks, n=136):
    return replace(family, sizes=(rows,), n=n, k=128 * k_blocks, bias="shared")


def is_for_few_rows(name):
    return "few rows" in name


def few_rows_plans(case, warps):
    plans = (plan(name, 0, each) for name in filter(is_for_few_rows, names(case)) for each in warps)
    return [each for each in plans if allows(case, each)]


def is_unquantized(name):
    return "unquantized" in name


def unquantized_plans(case, warps):
    kernels = filter(is_unquantized, library().variant_names)
    plans = (plan(name, 0, each) for name in kernels for each in warps)
    return [each for each in plans if allows(case, each, as_layer=True)]


def layer_of(gpu, rng, case, **members):
    sizes = case.rows, case.n, case.k
    return Linear(gpu, rng, case.format, *sizes, case.x_dtype, exact=case.exact, **members)


def block_case(family, **options):
    return BlockCase(family.format, promote=family.promote, x=family.x_dtype, **options)


def allows(case, plan, multiprocessors=NoGpu.multiprocessors, as_layer=False):
    machine, block = structure("machine_cost"), structure("variant_cost")
    library().call("fitted_costs", plan.variant, machine, block)
    try:
        problem = sizes_of(case), as_layer, multiprocessors
        library().call("estimate", *problem, plan, machine, block, ctypes.c_double())
    except Refusal as refusal:
        assert "no kernel fits" in str(refusal)
        return False
    return True


def names(case):
    """The kernels that this GEMM can be forced to."""
    return [name for name in library().variant_names if allows(case, plan(name))]


def names_in(family):
    """Those of a plain GEMM whose K goes round any ring."""
    return names(ragged_case(family, "offsets", (45,), LONGER_THAN_ANY_RING))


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

    def completed(**given):
        with contextlib.suppress(Refusal):
            return block.complete_plan(**given)

    found, gemms = {}, members("moe_plan", "qgemm_plan")
    ways = [given for given in combinations_of_choices() if completed(**given)]
    for given, gemm, name in itertools.product(ways, gemms, library().variant_names):
        if not completed(**given, **{gemm: plan(name, SPACINGS[0])}):  # as most are refused
            continue
        for spacing, split in itertools.product(spacings, splits):
            if complete := completed(**given, **{gemm: plan(name, spacing, split)}):
                assert getattr(complete, gemm).variant == name.encode()
                found[describe(complete)] = complete
    return list(found.values())


def run_each(problem, plans):
    """Checks a Gemm, Linear or Block under every plan, and then fails with all that were wrong."""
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
