"""Prunes a layer of SmolLM2-135M to 2:4, runs it in FP8, and prints the device, error and time."""

import logging
import time

import ml_dtypes
import numpy as np
import paddle
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import paddle_qgemm as pq
from paddle_qgemm.operators import devices

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = "model.layers.0.mlp.up_proj.weight"
TOKENS, CALLS = 256, 20


def load_weight(rng: np.random.Generator) -> tuple[np.ndarray, str]:
    """The layer's [N, K] weight, and where it came from."""
    try:
        path = hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:  # the hub's errors and those of its HTTP client share no base
        origin = f"seeded random weights, as {MODEL} did not download ({type(error).__name__})"
        return rng.normal(0, 0.2, (1536, 576)).astype(np.float32), origin
    with safe_open(path, "numpy") as checkpoint:
        return checkpoint.get_tensor(LAYER).astype(np.float32), f"{LAYER} of {MODEL}"


def relative_error(y: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(y - reference) / np.linalg.norm(reference))


def main() -> None:
    logging.disable(logging.INFO)  # importing Paddle makes the hub log every request
    if reason := devices.obstacle(devices.current_place()):
        print(f"Running on the CPU instead of {paddle.get_device()}: {reason}")
        paddle.set_device("cpu")
    rng = np.random.default_rng(0)
    weight, origin = load_weight(rng)
    x = rng.standard_normal((TOKENS, weight.shape[1]), np.float32)

    packed = pq.pack_weight(weight, "sparse_fp8", prune="magnitude")
    xq, xs = pq.quantize(paddle.to_tensor(x), "token")
    y = pq.matmul(xq, xs, packed).cpu().astype("float32").numpy()

    start = time.perf_counter()
    for _ in range(CALLS):
        last = pq.matmul(xq, xs, packed)
    last[:1].cpu()  # waits for the GPU
    seconds = (time.perf_counter() - start) / CALLS

    x_rounded = xq.numpy().view(ml_dtypes.float8_e4m3fn).astype(np.float64) * xs.numpy()
    kernel_error = relative_error(y, x_rounded @ packed.dequantize().T)
    print(f"device  {paddle.get_device()}")
    print(f"layer   {origin}, {list(weight.shape)}")
    print(f"error   {kernel_error:.2%} against float64 on the same pruned and rounded operands")
    print(f"        {relative_error(y, x @ weight.T):.2%} against the dense layer: what 2:4 costs")
    print(f"time    {seconds * 1e6:,.0f} us a call, {TOKENS} tokens")
    if not kernel_error <= 0.004:
        raise SystemExit("error: the result is outside the documented bound of 0.4%")


if __name__ == "__main__":
    main()
