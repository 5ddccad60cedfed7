"""Refusals that name their layer."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def about(layer: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{layer}: {error}") from error


def missing(layer: str, what: str) -> ValueError:
    return ValueError(
        f"{layer} got no {what} from the checkpoint. Check that the download or conversion is "
        "whole, and that config.json and the tensors' names are those of this architecture"
    )
