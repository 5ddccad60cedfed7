"""Our layers, as FastDeploy's static graphs need them.

Paddle's bytecode tracer runs a `QuantLinear` between two graphs, and FastDeploy allows one graph
only. A layer that is marked as unified is called on symbolic tensors instead, and so adds its
registered operators to the graph.
"""

import paddle
from paddle.jit import marker

from ...layers.linear import QuantLinear
from ...layers.moe import QuantMoE


@marker.unified
class TracedLinear(QuantLinear):
    pass


@marker.unified
class TracedMoE(QuantMoE):
    pass


@marker.unified
class SideBySide(paddle.nn.LayerList):
    """The GEMMs of a fused layer whose stored parts cannot be joined."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return paddle.concat([gemm(x) for gemm in self], axis=-1)
