"""Memory follows the largest layer, not the checkpoint."""

import tracemalloc

import numpy as np
import paddle
import pytest
from checkpoints import convert, normal, write_source

from paddle_qgemm.convert import plan, slabs, workers

pytestmark = pytest.mark.host


@pytest.mark.parametrize("container", ["safetensors", "pdparams"])
def test_forty_layers_need_the_memory_of_six(tmp_path, rng, monkeypatch, container):
    monkeypatch.setattr(plan, "BATCH_BYTES", 1)
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 1)
    layer = normal(rng, 1024, 512).view(np.uint16)
    tensors = {f"layers.{index}.fc.weight": layer.copy() for index in range(40)}
    if container == "pdparams":
        paddle.save(tensors, str(source := tmp_path / "model.pdparams"))
    else:
        source = write_source(tmp_path / "source", tensors)
    convert(source, tmp_path / "first", "--format", "fp8", "--include", "layers.0")  # for imports
    tracemalloc.start()
    try:
        convert(source, tmp_path / "out", "--format", "fp8", "--jobs", 1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert layer.nbytes / 2 < peak < 6 * layer.nbytes


def test_workers_keep_the_order_and_do_not_run_far_ahead():
    tasks = iter(range(0, -1000, -1))
    results = workers.ordered_map(abs, tasks, 2)
    assert [next(results) for _ in range(100)] == list(range(100))
    results.close()
    assert len(list(tasks)) > 850
