"""What a model may do with an `nn.Linear`, and what a caller may not do with `out`."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_qgemm as pq


class Model(nn.Layer):
    def __init__(self, rng):
        super().__init__()
        self.before, self.fc, self.after = nn.LayerNorm(128), nn.Linear(128, 128), nn.LayerNorm(128)
        shapes = (2, 256, 128), (2, 128, 128)
        self.moe = pq.QuantMoE(*(pq.pack_weight(rng.normal(size=s), "fp8") for s in shapes))

    def forward(self, x):
        x = self.fc(input=self.before(x))
        ids = paddle.zeros([x.shape[0], 1], "int32")
        return self.after(x + self.moe(x, ids, paddle.nn.functional.sigmoid(x[:, :1])))


@pytest.mark.host
def test_the_keyword_of_linear_works_eagerly_and_in_a_graph_without_eval(rng):
    model, x = Model(rng), paddle.randn([4, 128])
    pq.quantize_model(model, "fp8")
    np.testing.assert_array_equal(model.fc(input=x).numpy(), model.fc(x).numpy())
    with pytest.raises(TypeError, match="give only one"):
        model.fc(x, input=x)
    eager = model(x).numpy()
    assert model.training
    np.testing.assert_array_equal(paddle.jit.to_static(model, full_graph=True)(x).numpy(), eager)


@pytest.mark.parametrize("first_row", [0, 3, 4])
def test_an_out_that_overlaps_x_is_refused(rng, first_row):
    weight = pq.pack_weight(rng.normal(size=(64, 128)), "fp8")
    memory, scale = paddle.zeros([8, 128], "uint8"), paddle.ones([1])
    x = memory[:4].view(paddle.float8_e4m3fn)
    out = memory.view(paddle.float16)[first_row : first_row + 4]
    if first_row < 4:
        with pytest.raises(ValueError, match="out must not share memory with x"):
            pq.matmul(x, scale, weight, out=out)
    else:
        assert not pq.matmul(x, scale, weight, out=out).numpy().any()
