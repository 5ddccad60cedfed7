"""A language model small enough to quantize in milliseconds."""

import numpy as np
import paddle
from paddle import nn

VOCABULARY, HIDDEN, WIDTH = 200, 48, 136


class ToyLayer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.up_proj = nn.Linear(HIDDEN, WIDTH, bias_attr=nn.initializer.Normal())
        self.down_proj = nn.Linear(WIDTH, HIDDEN, bias_attr=False)
        self.calls = 0

    def forward(self, x, *, gain):
        self.calls += 1
        return x + self.down_proj(paddle.tanh(self.up_proj(self.norm(x) * gain))), None


class Toy(nn.Layer):
    """Each block has an argument of its own. `wiring` says what else happens between them."""

    def __init__(self, wiring="chain", depth=3, seed=0):
        super().__init__()
        paddle.seed(seed)
        self.wiring = wiring
        self.embed_tokens = nn.Embedding(VOCABULARY, HIDDEN, weight_attr=nn.initializer.Normal())
        self.layers = nn.LayerList([ToyLayer() for _ in range(depth)])
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, ids):
        states = [self.embed_tokens(ids)]
        for index, block in enumerate([*self.layers] * (2 if self.wiring == "loop" else 1)):
            x = states[-1]
            if self.wiring == "skip":
                x = sum(states)
            elif self.wiring == "in_place":
                x.add_(paddle.linspace(0, 1, HIDDEN))
            states.append(block(x, gain=paddle.linspace(0.5, 1 + index, HIDDEN))[0])
        return self.lm_head(states[-1])


def relative_error(got, wanted):
    got, wanted = (tensor.astype("float32").numpy() for tensor in (got, wanted))
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
