"""Running a checkpoint in transformers' own model code, to record it or to score it.

This folder alone imports PyTorch and transformers, which are an optional extra.
"""

from importlib import metadata, util

from .._requirements import pip

_REQUIREMENTS = ("greenlet", "torch", "transformers>=5.17")  # the extra, as in pyproject.toml
_OLDEST_TRANSFORMERS = (5, 17)


def _check_extra() -> None:
    missing = [name for name in ("transformers", "torch", "greenlet") if not util.find_spec(name)]
    if missing:
        problem = f"{missing[0]} is not installed"
    else:
        version = metadata.version("transformers")
        if tuple(map(int, version.split(".")[:2])) >= _OLDEST_TRANSFORMERS:
            return
        problem = f"transformers {version} is too old"
    raise ModuleNotFoundError(
        f"record and evaluate need the extra paddle-qgemm[transformers], and {problem}. Run:\n"
        f"  {pip('install', *_REQUIREMENTS)}"
    )


_check_extra()
