"""One GEMM, dense or grouped, on activations that are quantized already."""
