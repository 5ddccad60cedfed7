"""The C interface refuses bad arguments with a message that names them, before any launch.

Each case spoils a call that is otherwise right. Its pointers lead nowhere, and none is followed.
"""

import ctypes
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from build_support.c_interface import Refusal, enumerator, structure
from support import variants
from support.c_blocks import Block, BlockCase
from support.c_interface import Gemm, library, needs_kernels
from support.c_linear import Linear
from support.driver import NoGpu
from support.problems import SGLANG, Case, draw

pytestmark = needs_kernels

SOMEWHERE, MISALIGNED = 256, 264
BF16, FP16, FP32 = map(enumerator, ("bf16", "fp16", "fp32"))
ALWAYS, NEVER = enumerator("always"), enumerator("never")


def spoilt(args, changes):
    """A name such as "down.w" reaches into a nested structure."""
    for path, value in changes.items():
        *outer, name = path.split(".")
        setattr(functools.reduce(getattr, outer, args), name, value)
    return args


def refuses(message, function, *arguments):
    __tracebackhide__ = True
    with pytest.raises(Refusal, match=re.escape(message)):
        library().call(function, *arguments)


def cases(*table):
    return pytest.mark.parametrize("case", table, ids=str)


def gemm(format="fp8", grouping="offsets"):
    case = Case(format, grouping, n=136, k=256, bias="expert")
    return Gemm(NoGpu(), draw(np.random.default_rng(0), case)).args


def block(format="fp8", **options):
    return Block(NoGpu(), np.random.default_rng(0), BlockCase(format, **options)).args


def linear(format="fp8", **options):
    return Linear(NoGpu(), np.random.default_rng(0), format, k=256, **options).args


def quantizer():
    sizes = {"experts": 1, "capacity": 3, "k": 200, "q_pitch": 208}
    arrays = {"x": SOMEWHERE, "q": SOMEWHERE, "scale": SOMEWHERE}
    return structure("quantize_args", granularity=enumerator("per_token"), **sizes, **arrays)


@pytest.mark.host
@cases(
    ("experts must be 1 to 2^16", {"experts": 0}),
    ("experts must be 1 to 2^16", {"experts": 2**16 + 1}),
    ("rows must be 0 to 2^26", {"rows": -1}),
    ("rows must be 0 to 2^26", {"rows": 2**26 + 1}),
    ("n must be 0 to 2^20", {"n": -1}),
    ("n must be 0 to 2^20", {"n": 2**20 + 1}),
    ("k must be 1 to 2^20", {"k": 0}),
    ("k must be 1 to 2^20", {"k": 2**20 + 1}),
    ("rows times n must be at most 2^36", {"rows": 2**20, "n": 2**16 + 1}),
    ("grouping is not a qgemm_grouping", {"grouping": -1}),
    ("grouping is not a qgemm_grouping", {"grouping": 5}),
    ("format is not a qgemm_format", {"format": -1}),
    ("format is not a qgemm_format", {"format": 99}),
    ("a dense GEMM has one expert", {"experts": 2}, "fp8", "dense"),
    ("masked rows must be experts times a capacity", {"rows": 7}, "fp8", "masked"),
    ("n to be a multiple of 8", {"n": 132}, SGLANG),
    ("and k of 128", {"k": 192}, SGLANG),
    ("a_dtype must be bfloat16 or float16", {"a_dtype": FP32}, "w4a16"),
    ("a_dtype must be bfloat16 or float16", {"a_dtype": -1}, "nvfp4"),
)
def test_a_gemms_sizes(case):
    message, changes, *kind = case
    args = spoilt(gemm(*kind), changes)
    refuses(message, "matmul", args, None)
    with pytest.raises(Refusal, match=re.escape(message)):
        library().list_plans(args, 132)


BAD_WEIGHTS = [
    ("w and w_pitch must be aligned", {"w": None}, "w4a8"),
    ("w and w_pitch must be aligned", {"w": MISALIGNED}, "sparse_fp8"),
    ("w and w_pitch must be aligned", {"w_pitch": 1000}, "fp8"),
    ("with w_pitch at least k", {"w_pitch": 240}, "block_fp8"),
    ("sparse weights need w_meta", {"w_meta": None}, "sparse_fp8"),
    ("sparse weights need w_meta", {"w_meta": MISALIGNED}, "sparse_fp8"),
    ("w_scale is needed", {"w_scale.data": None}, "fp8"),
    ("w and w_pitch must be aligned", {"w": MISALIGNED}, "nvfp4"),
    ("for integer weights must be aligned", {"w_scale.data": MISALIGNED}, "w4a8"),
    ("for integer weights must be aligned", {"w_scale.data": MISALIGNED}, "w8a16"),
    ("w_scale must have a dtype", {"w_scale_dtype": BF16}, "block_fp8"),
    ("w_scale must have a dtype", {"w_scale_dtype": FP32}, SGLANG),
    ("w_scale must have a dtype", {"w_scale_dtype": FP16}, "w4a8"),
    ("w_scale must have a dtype", {"w_scale_dtype": BF16}, "nvfp4"),
    ("w_scale must have a dtype", {"w_scale_dtype": 3}, "w4a16"),
]


@pytest.mark.host
@cases(
    *BAD_WEIGHTS,
    ("a and a_pitch must be aligned", {"a": None}),
    ("a and a_pitch must be aligned", {"a": MISALIGNED}),
    ("a and a_pitch must be aligned", {"a_pitch": 264}),
    ("with a_pitch at least k", {"a_pitch": 240}),
    ("with a_pitch at least k", {"a_pitch": 496}, "w4a16"),
    ("block FP8 needs a_scale", {"a_scale.data": None}, "block_fp8"),
    ("a_scale's row stride must fit in 32 bits", {"a_scale.row_stride": 2**31}),
    ("this grouping needs groups", {"groups": None}),
    ("spans need span_sizes", {"span_sizes": None}, SGLANG),
    ("a row index needs a workspace", {"workspace": None}, "fp8", "expert_index"),
    ("out must be bfloat16 or float16", {"out": None}),
    ("out must be bfloat16 or float16", {"out_dtype": FP32}),
)
def test_a_gemms_operands(case):
    message, changes, *kind = case
    refuses(message, "matmul", spoilt(gemm(*kind), changes), None)


@pytest.mark.host
@pytest.mark.parametrize("member", ["row_spacing", "splits", "max_sms"])
def test_a_plans_negative_member(member):
    plan = structure("plan", **{member: -1})
    refuses("must not be negative", "matmul_planned", gemm(), plan, None)
    refuses("must not be negative", "moe_planned", block(), structure("moe_plan", down=plan), None)
    refuses(
        "must not be negative",
        "moe_complete_plan",
        block(),
        132,
        spoilt(structure("moe_plan"), {"gate_up": plan}),
    )


@pytest.mark.host
@cases(
    (Case("w4a8"), Case("fp8")),
    (Case("fp8", promote=False), Case("fp8")),
    (Case("fp8", promote=False), Case("fp8", promote=False, batch_invariant=True)),
    (Case("w4a16"), Case("w4a16", x_dtype=np.dtype("float16"))),
    (Case("nvfp4", x_dtype=np.dtype("float16")), Case("nvfp4")),
)
def test_a_kernel_cannot_be_forced_on_a_gemm_that_it_would_get_wrong(case):
    its_own, other = (set(variants.names_in(family)) for family in case)
    assert its_own - other


impossible_plans = cases(
    ("variant must be a name from qgemm_variant_name", {"variant": b"fp8 1x1"}, {}),
    ("no kernel fits", {"row_spacing": 257}, {}),
    ("no kernel fits", {"splits": 3}, {}),  # K has two blocks
    ("no kernel fits", {"splits": 2}, {"batch_invariant": True}),
    ("no kernel fits", {"splits": 2, "max_sms": 1}, {}),
)


@pytest.mark.host
@impossible_plans
def test_an_impossible_plan_has_no_estimate(case):
    message, plan, changes = case
    costs = structure("machine_cost"), structure("variant_cost"), ctypes.c_double()
    refuses(message, "estimate", spoilt(gemm(), changes), 0, 132, structure("plan", **plan), *costs)


@pytest.mark.gpu
@impossible_plans
def test_an_impossible_plan_is_not_launched(gpu, case):
    message, plan, changes = case
    refuses(message, "matmul_planned", spoilt(gemm(), changes), structure("plan", **plan), None)


@pytest.mark.host
def test_questions_about_plans():
    room = structure("plan"), ctypes.c_int32(1)
    refuses("an empty GEMM has no plan", "list_plans", spoilt(gemm(), {"rows": 0}), 0, 132, *room)
    refuses("a layer's GEMM is dense", "list_plans", gemm(), 1, 132, *room)
    refuses("multiprocessors must be positive", "list_plans", gemm(), 0, 0, *room)
    for name in (None, b"fp8"):
        costs = structure("machine_cost"), structure("variant_cost")
        refuses("variant must be a name", "fitted_costs", name, *costs)
    plan = structure("moe_plan")
    refuses(
        "an empty block has no plan", "moe_complete_plan", spoilt(block(), {"tokens": 0}), 132, plan
    )
    refuses("multiprocessors must be positive", "moe_complete_plan", block(), 0, plan)
    assert library().function("variant_name")(-1) is None


@pytest.mark.host
@cases(
    ("experts must be 1 to 2^16", {"experts": 0}, {}),
    ("experts must be 1 to 2^16", {"experts": 2**16 + 1}, {}),
    ("hidden must be 1 to 2^20", {"hidden": 0}, {}),
    ("hidden must be 1 to 2^20", {"hidden": 2**20 + 1}, {}),
    ("inner must be 1 to 2^19", {"inner": 0}, {}),
    ("inner must be 1 to 2^19", {"inner": 2**19 + 1}, {}),
    ("ids or counts, not both", {"counts": SOMEWHERE}, {}),
    ("top_k must be positive", {"top_k": 0}, {}),
    ("tokens * top_k must be from 0", {"tokens": -1}, {}),
    ("tokens * top_k must be from 0", {"tokens": 2**16, "top_k": 2**16}, {}),
    ("activation is not a qgemm_activation", {"activation": -1}, {}),
    ("activation is not a qgemm_activation", {"activation": 99}, {}),
    ("limit must be positive", {"limit": -1}, {}),
    ("limit must be positive", {"limit": float("nan")}, {}),
    ("max_sms must not be negative", {"max_sms": -1}, {}),
    ("format is not a qgemm_format", {"gate_up.format": 99}, {}),
    ("format is not a qgemm_format", {"down.format": -1}, {}),
    ("and k of 128", {"inner": 192}, {"down_format": SGLANG}),
    ("masked rows must be experts times a capacity", {"tokens": 7}, {"masked": True}),
    ("tokens must be below 64 GB", {"tokens": 2**15, "hidden": 2**20}, {"format": "w4a16"}),
)
def test_a_blocks_sizes(case):
    message, changes, options = case
    args = spoilt(block(**options), changes)
    refuses(message, "moe", args, None)
    refuses(message, "moe_workspace_bytes", args, ctypes.c_int64())
    refuses(message, "moe_complete_plan", args, 132, structure("moe_plan"))


@pytest.mark.host
@cases(
    ("x and out are needed", {"x": None}, {}),
    ("x and out are needed", {"out": None}, {}),
    ("x and x_pitch must be aligned", {"x": MISALIGNED}, {"x": "token"}),
    ("x and x_pitch must be aligned", {"x_pitch": 408}, {"x": "token"}),
    ("x_pitch at least hidden", {"x_pitch": 384}, {"x": "token"}),
    ("x below 64 GB", {"x_pitch": 2**35}, {"x": "token"}),
    ("x_scale's row stride must fit", {"x_scale.row_stride": 2**31}, {"x": "token"}),
    ("a dtype must be", {"x_dtype": 3}, {}),
    ("a dtype must be", {"out_dtype": -1}, {}),
    ("a dtype must be", {"weights_dtype": 3}, {}),
    ("a masked out must be bfloat16 or float16", {"out_dtype": FP32}, {"masked": True}),
    ("needs ids and weights, or counts", {"ids": None}, {}),
    ("needs ids and weights, or counts", {"weights": None}, {}),
    ("id_bytes must be 4 or 8", {"id_bytes": 2}, {}),
    ("their ids from 0", {"first_expert": -1}, {}),
    ("their ids from 0", {"first_expert": 2**31 - 2}, {}),
    ("workspace must be aligned", {"workspace": None}, {}),
    ("workspace must be aligned", {"workspace": MISALIGNED}, {}),
)
def test_a_blocks_operands(case):
    message, changes, options = case
    refuses(message, "moe", spoilt(block(**options), changes), None)


@pytest.mark.host
def test_a_workspace_that_is_one_byte_short():
    for function, args in ("moe", block()), ("linear", linear()):
        args.workspace_bytes -= 1
        refuses(f"what qgemm_{function}_workspace_bytes says", function, args, None)


@pytest.mark.host
@cases(*BAD_WEIGHTS)
@pytest.mark.parametrize("projection", ["gate_up", "down"])
def test_a_blocks_weights(case, projection):
    message, changes, format = case
    args = block(format)
    spoilt(getattr(args, projection), changes)
    refuses(message, "moe", args, None)


@pytest.mark.host
@cases(
    ("by_slot", {"by_slot": ALWAYS}, {"masked": True}),
    ("by_slot", {"by_slot": ALWAYS}, {"tokens": 600}),
    ("gather_in_loads", {"gather_in_loads": ALWAYS}, {"masked": True}),
    ("gather_in_loads", {"gather_in_loads": NEVER}, {"x": "token"}),
    ("gated_epilogue", {"gated_epilogue": ALWAYS}, {"inner": 136}),
    ("gated_epilogue", {"gated_epilogue": ALWAYS}, {"batch_invariant": True}),
    ("gated_epilogue", {"gated_epilogue": ALWAYS}, {"format": "block_fp8", "down_format": "w4a8"}),
    ("gated_epilogue", {"gated_epilogue": ALWAYS}, {"format": "block_fp8", "down_format": "nvfp4"}),
    ("by_slot", {"by_slot": ALWAYS}, {"format": "w4a16", "misalign": 1}),
    ("no kernel fits this block and plan", {"down.row_spacing": 257}, {"tokens": 600}),
)
def test_a_blocks_impossible_plan(case):
    message, changes, options = case
    refuses(
        message, "moe_complete_plan", block(**options), 132, spoilt(structure("moe_plan"), changes)
    )


@pytest.mark.host
@cases(
    ("rows must be 0 to 2^26", {"rows": -1}),
    ("n must be 0 to 2^20", {"n": 2**20 + 1}),
    ("k must be 1 to 2^20", {"k": 0}),
    ("x_dtype must be", {"x_dtype": 3}),
    ("max_sms must not be negative", {"max_sms": -1}),
    ("format is not a qgemm_format", {"weight.format": 99}),
)
def test_a_linear_layers_sizes(case):
    message, changes = case
    args = spoilt(linear(), changes)
    refuses(message, "linear", args, None)
    refuses(message, "linear_workspace_bytes", args, ctypes.c_int64())


@pytest.mark.host
@cases(
    *((text, {f"weight.{k}": v for k, v in bad.items()}, f) for text, bad, f in BAD_WEIGHTS),
    ("x and out are needed", {"x": None}, "fp8"),
    ("x and out are needed", {"out": None}, "w4a16"),
    ("workspace must be aligned", {"workspace": None}, "fp8"),
    ("workspace must be aligned", {"workspace": MISALIGNED}, "block_fp8"),
    # Its workspace of nothing was for another x.
    ("what qgemm_linear_workspace_bytes says", {"x": MISALIGNED}, "w4a16"),
    ("what qgemm_linear_workspace_bytes says", {"x_dtype": FP32}, "nvfp4"),
)
def test_a_linear_layers_operands(case):
    message, changes, format = case
    refuses(message, "linear", spoilt(linear(format), changes), None)


@pytest.mark.host
@cases(
    ("experts * capacity must be from 0", {"experts": -1}),
    ("experts * capacity must be from 0", {"capacity": -1}),
    ("experts * capacity must be from 0", {"experts": 2**16, "capacity": 2**16}),
    ("k and q_pitch must satisfy", {"k": -1}),
    ("k and q_pitch must satisfy", {"q_pitch": 199}),
    ("k and q_pitch must satisfy", {"q_pitch": 2**20 + 1}),
)
def test_a_quantizers_sizes(case):
    message, changes = case
    refuses(message, "quantize", spoilt(quantizer(), changes), None)


@pytest.mark.gpu
@cases(
    ("a dtype must be", {"x_dtype": 3}),
    ("granularity must be", {"granularity": 4}),
    ("needs a workspace", {"granularity": enumerator("per_tensor")}),
)
def test_what_a_quantizer_refuses_once_the_gpu_is_found(gpu, case):
    message, changes = case
    refuses(message, "quantize", spoilt(quantizer(), changes), None)


@pytest.mark.host
def test_empty_work_needs_no_operands():
    library().call("matmul", structure("matmul_args", experts=1, n=8, k=8), None)
    library().call("moe", structure("moe_args", experts=1, hidden=8, inner=8, top_k=1), None)
    library().call("linear", structure("linear_args", n=8, k=8), None)
    library().call("linear", structure("linear_args", rows=8, k=8), None)


@pytest.mark.host
def test_a_message_outlasts_another_threads_call():
    matmul = library().function("matmul")
    address_of_message = ctypes.CFUNCTYPE(ctypes.c_void_p, *matmul.argtypes)(
        ctypes.cast(matmul, ctypes.c_void_p).value
    )
    address = address_of_message(spoilt(gemm(), {"k": 0}), None)
    with ThreadPoolExecutor() as pool:
        assert b"n must be" in pool.submit(matmul, spoilt(gemm(), {"n": -1}), None).result()
    assert ctypes.string_at(address).startswith(b"k must be")
