import contextlib

import pytest

from support.driver import Gpu


@pytest.fixture
def gpu():
    with contextlib.closing(Gpu()) as opened:
        yield opened
