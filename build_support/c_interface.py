"""The kernels' C interface for ctypes, read from its headers. The tests and benchmarks share it.

Names leave out the `qgemm_` that they have in C.
"""

import ctypes
import functools
import graphlib
import itertools
import re
from pathlib import Path
from typing import Any

from .libraries import IN_TREE, ROOT

BUILT = IN_TREE / "libqgemm.so"
MAX_PLANS = 1024  # far more than any problem has

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_STATEMENT = re.compile(
    r"(?:typedef )?(?P<kind>enum|struct) \{(?P<body>[^{}]*)\} ?(?P<type>\w*);"
    r"|(?P<result>\w+\*?) (?P<function>\w+)\((?P<parameters>[^()]*)\);"
)


class Refusal(ValueError):
    """The message that a C function returned."""


class Declarations:
    def __init__(self, source: str) -> None:
        self.types: dict[str, Any] = {
            "int32_t": ctypes.c_int32,
            "int64_t": ctypes.c_int64,
            "float": ctypes.c_float,
            "double": ctypes.c_double,
            "char*": ctypes.c_char_p,
            "void*": ctypes.c_void_p,
        }
        self.enumerators: dict[str, int] = {}
        self.members: dict[str, dict[str, str]] = {}  # of each structure, with their C types
        self.prototypes: dict[str, list[Any]] = {}  # the result's type, then the parameters'

        source = re.sub(r"(?s)#ifdef __cplusplus.*?#endif", "", source)
        source = " ".join(re.sub(r"//.*|#.*|\bconst\b", "", source).split())
        if unread := _STATEMENT.sub("", source).strip():
            raise SyntaxError(f"cannot read this part of the C headers: {unread}")
        for statement in _STATEMENT.finditer(source):
            if statement["kind"] == "enum":
                self._add_enumeration(statement["type"], statement["body"])
            elif statement["kind"] == "struct":
                self._add_structure(statement["type"], statement["body"])
            else:
                self._add_function(*statement.group("function", "result", "parameters"))

    def _add_enumeration(self, name: str, body: str) -> None:
        self.types[name], value = ctypes.c_int32, -1
        for entry in body.strip(" ,").split(","):
            word, _, given = entry.partition("=")
            number, _, shift = given.partition("<<")
            value = int(number) << int(shift or 0) if given else value + 1
            self.enumerators[word.strip()] = value

    def _add_structure(self, name: str, body: str) -> None:
        lines = [line.replace(",", " ").split() for line in body.strip(" ;").split(";")]
        self.members[name] = {member: kind for kind, *names in lines for member in names}
        fields = [
            # A member that points to data takes an address on the device.
            (member, self.types.get(kind, ctypes.c_void_p) if "*" in kind else self.types[kind])
            for member, kind in self.members[name].items()
        ]
        # Empty slots make a misspelt member an error.
        self.types[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})

    def _add_function(self, name: str, result: str, parameters: str) -> None:
        kinds = [result, *(parameter.split()[0] for parameter in parameters.split(","))]
        self.prototypes[name] = [
            self.types.get(kind) or ctypes.POINTER(self.types[kind[:-1]]) for kind in kinds
        ]


def headers() -> dict[str, str]:
    """The text of each public header, after those that it includes."""
    texts = {path.name: path.read_text() for path in sorted(ROOT.glob("gpu_kernels/qgemm*.h"))}
    includes = {name: re.findall(r'#include "(.+)"', text) for name, text in texts.items()}
    return {name: texts[name] for name in graphlib.TopologicalSorter(includes).static_order()}


@functools.cache
def declarations() -> Declarations:
    return Declarations("".join(headers().values()))


def structure(name: str, /, **members: Any) -> Any:
    return declarations().types[f"qgemm_{name}"](**members)


def members(name: str, of_type: str) -> list[str]:
    """The names of a structure's members that have one C type, such as "qgemm_choice"."""
    declared = declarations().members[f"qgemm_{name}"]
    return [member for member, kind in declared.items() if kind == of_type]


def enumerator(name: str) -> int:
    return declarations().enumerators[f"QGEMM_{name.upper()}"]


def dtype_code(dtype: object) -> int:
    """The qgemm_dtype of a NumPy or PyTorch dtype."""
    return enumerator(_DTYPES[str(dtype).removeprefix("torch.")])


def describe(plan: Any) -> str:
    """A qgemm_plan or a qgemm_moe_plan in words."""
    if hasattr(plan, "variant"):
        name = (plan.variant or b"any variant").decode()
        return f"{name}, spacing {plan.row_spacing}, K split {plan.splits}"
    gemms = [
        f"{gemm}: {describe(getattr(plan, gemm))}" for gemm in members("moe_plan", "qgemm_plan")
    ]
    return "; ".join([steps_of(plan), *gemms])


def steps_of(plan: Any) -> str:
    """The choices that a qgemm_moe_plan turns on."""
    choices = members("moe_plan", "qgemm_choice")
    return "+".join(c for c in choices if getattr(plan, c) == enumerator("always")) or "plain"


def combinations_of_choices() -> list[dict[str, int]]:
    """Every way to turn the choices of a qgemm_moe_plan on or off."""
    choices = members("moe_plan", "qgemm_choice")
    each = itertools.product(map(enumerator, ("never", "always")), repeat=len(choices))
    return [dict(zip(choices, values, strict=True)) for values in each]


class Library:
    """One build of libqgemm.so. Several may be loaded."""

    def __init__(self, path: Path = BUILT) -> None:
        self.path = path
        self._loaded = ctypes.CDLL(str(path.resolve()))

    def function(self, name: str) -> Any:
        function = getattr(self._loaded, f"qgemm_{name}")
        function.restype, *function.argtypes = declarations().prototypes[f"qgemm_{name}"]
        return function

    def call(self, name: str, *arguments: Any) -> None:
        """Calls a function that returns a message, and raises the message as a Refusal."""
        if message := self.function(name)(*arguments):
            raise Refusal(message.decode())

    @functools.cached_property
    def variant_names(self) -> list[str]:
        names = map(self.function("variant_name"), itertools.count())
        return [name.decode() for name in itertools.takewhile(bool, names)]

    def choose_variant(self, args: Any, multiprocessors: int) -> tuple[str, int]:
        """The kernel that qgemm_matmul picks, and the number of ways that it splits K."""
        splits = ctypes.c_int32()
        index = self.function("choose_variant")(args, multiprocessors, splits)
        if index < 0:
            raise Refusal("no kernel is chosen for these sizes")
        return self.variant_names[index], splits.value

    def list_plans(self, args: Any, multiprocessors: int) -> list[Any]:
        plans = (declarations().types["qgemm_plan"] * MAX_PLANS)()
        count = ctypes.c_int32(MAX_PLANS)
        self.call("list_plans", args, multiprocessors, plans, count)
        return plans[: count.value]

    def workspace_bytes(self, function: str, args: Any) -> int:
        size = ctypes.c_int64()
        self.call(f"{function}_workspace_bytes", args, size)
        return size.value

    def moe_workspace_bytes(self, args: Any) -> int:
        return self.workspace_bytes("moe", args)

    def complete_moe_plan(self, args: Any, multiprocessors: int, **given: Any) -> Any:
        plan = structure("moe_plan", **given)
        self.call("moe_complete_plan", args, multiprocessors, plan)
        return plan

    def moe_plans(self, args: Any, multiprocessors: int) -> list[Any]:
        """A complete plan for each combination of choices that this block allows."""
        self.complete_moe_plan(args, multiprocessors)  # bad arguments must not pass for no plans
        plans = []
        for given in combinations_of_choices():
            try:
                plans.append(self.complete_moe_plan(args, multiprocessors, **given))
            except Refusal:
                continue
        return plans
