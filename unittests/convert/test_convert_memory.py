"""Memory follows the largest layer, not the checkpoint."""

import json
import os
import resource
import shutil
import subprocess
import tracemalloc

import numpy as np
import paddle
import pytest
from checkpoints import COMMAND, convert, normal, read, refusal, write_source

from paddle_qgemm.convert import plan, slabs, workers
from paddle_qgemm.sources import source as sources

pytestmark = pytest.mark.host


def peak_of(source, out, *options):
    """The least of a few conversions' peaks.

    One of them may also import modules, and one may see Python rebuild its table of interned
    strings, which takes 8 MB.
    """
    peaks = []
    for _ in range(3):
        shutil.rmtree(out, ignore_errors=True)
        tracemalloc.start()
        try:
            convert(source, out, "--format", "fp8", *options)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)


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
    peak = peak_of(source, tmp_path / "out", "--jobs", 1)
    assert layer.nbytes / 2 < peak < 6 * layer.nbytes


def test_many_small_tensors_take_what_the_docs_say_up_to_a_limit(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(plan, "MAX_ITEMS", 500)
    tensors = {f"model.layers.{index}.mlp.bias": np.ones(1, np.float32) for index in range(4000)}
    source = write_source(tmp_path / "source", tensors | {"fc.weight": normal(rng, 8, 16)})
    assert peak_of(source, tmp_path / "out") < 3000 * len(tensors)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 9
    monkeypatch.setattr(sources, "MAX_TENSORS", 4000)
    assert "more than 4,000" in refusal("convert", source, tmp_path / "no", "--format", "fp8")


@pytest.mark.parametrize("is_read", [False, True])
def test_a_source_file_that_is_larger_than_the_address_space(tmp_path, is_read):
    """The file is nearly all a hole. What the index puts in another file is never read."""
    limit, source = 4 << 30, write_source(tmp_path / "source", {"big": np.ones(1)})
    specs = {
        "fc.weight": {"dtype": "F32", "shape": [8, 16], "data_offsets": [0, 512]},
        "big": {"dtype": "U8", "shape": [limit], "data_offsets": [512, 512 + limit]},
    }
    header = json.dumps(specs).encode()
    (source / "large.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(source / "large.safetensors", 8 + len(header) + 512 + limit)
    places = {"fc.weight": "large.safetensors", "big": "model.safetensors"}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    named = source / "large.safetensors" if is_read else source
    result = subprocess.run(
        [*COMMAND, "convert", named, tmp_path / "out", "--format", "fp8", "--layout", "nk"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if is_read:
        assert result.returncode == 1 and result.stderr.startswith("error: out of memory")
        assert len(result.stderr.splitlines()) == 1
    else:
        assert list(read(tmp_path / "out")[0]) == ["fc.weight"]


def test_workers_keep_the_order_and_do_not_run_far_ahead():
    tasks = iter(range(0, -1000, -1))
    results = workers.ordered_map(abs, tasks, 2)
    assert [next(results) for _ in range(100)] == list(range(100))
    results.close()
    assert len(list(tasks)) > 850
