"""A model is calibrated, saved, loaded and run where its weights are."""

import numpy as np
import pytest
from paddle import nn

import paddle_qgemm as pq
from support.tensors import download, upload


@pytest.mark.parametrize(("format", "prune"), [("w4a8", None), ("sparse_fp8", "sparsegpt")])
def test_a_calibrated_model_runs_on_the_device(device, rng, tmp_path, format, prune):
    model, fresh = (nn.Sequential(nn.Linear(96, 200), nn.Linear(200, 80)) for _ in range(2))
    wanted = rng.normal(size=(512, 96)).astype(np.float32)
    x = upload(wanted)
    with pytest.warns(UserWarning, match="fell back"):
        report = pq.quantize_model(model, format, prune=prune, calibration=[upload(wanted[:128])])
    assert report["0"].method == (prune or "gptq")
    pq.save_model(model, tmp_path / "saved")
    pq.load_model(fresh, tmp_path / "saved")

    for layer in model:
        wanted = wanted @ layer.weight.dequantize().T + download(layer.bias)
    got = download(model(x))
    assert np.linalg.norm(got - wanted) < 0.05 * np.linalg.norm(wanted)  # two FP8 activations
    np.testing.assert_array_equal(download(fresh(x)), got)
