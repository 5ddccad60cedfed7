import pytest

from paddle_qgemm.convert import slabs


@pytest.fixture
def many_slabs(monkeypatch):
    """Makes each band of 128 rows a slab, so that even a tiny weight is joined from several."""
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 1)
