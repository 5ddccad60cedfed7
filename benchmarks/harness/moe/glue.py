"""Fused Triton kernels for the peers that ship GEMMs and nothing to go between them."""

# Triton reads a kernel's annotations as part of its signature, so these have only its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def combine(y, rows, weights, out, H: tl.constexpr, K: tl.constexpr, MOVED: tl.constexpr):
    token, at = tl.program_id(0), tl.program_id(1) * 512 + tl.arange(0, 512)
    total = tl.zeros([512], tl.float32)
    for j in tl.static_range(K):
        row = tl.load(rows + token * K + j) if MOVED else token * K + j
        total += tl.load(weights + token * K + j) * tl.load(y + row.to(tl.int64) * H + at)
    tl.store(out + token * H + at, total)


@triton.jit
def store_groups(x, inside, q, scale, row, row_stride, group_stride, WIDTH: tl.constexpr):
    """Quantizes x [8, 128], this program's groups of a row."""
    group = tl.program_id(1) * 8 + tl.arange(0, 8)
    size = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448
    codes = (x / size[:, None]).to(tl.float8e4nv)
    tl.store(q + row * WIDTH + group[:, None] * 128 + tl.arange(0, 128), codes, inside)
    tl.store(scale + row * row_stride + group * group_stride, size, group * 128 < WIDTH)


@triton.jit
def sorted_rows(
    x, slots, tiles, padded, q, scale, experts, rows, R, room, K: tl.constexpr, WIDTH: tl.constexpr
):
    """Gathers a row if K is the top k, or applies SwiGLU if it is 0; then quantizes it."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row, row < tl.load(padded), R)
    at = tl.program_id(1) * 1024 + tl.arange(0, 8)[:, None] * 128 + tl.arange(0, 128)
    if K > 0:
        tl.store(experts + row, tl.load(tiles + row // 128, slot < R, -1))
    if slot < R:
        if K > 0:
            tl.store(rows + slot, row)
            values = tl.load(x + slot // K * WIDTH + at, at < WIDTH, 0).to(tl.float32)
        else:
            gate = tl.load(x + row * 2 * WIDTH + at, at < WIDTH, 0).to(tl.float32)
            up = tl.load(x + (row * 2 + 1) * WIDTH + at, at < WIDTH, 0)
            values = gate * tl.sigmoid(gate) * up
        store_groups(values, at < WIDTH, q, scale, row, 1, room, WIDTH)


@triton.jit
def masked_swiglu(x, counts, q, scale, capacity, WIDTH: tl.constexpr):
    """Applies SwiGLU and quantizes. The programs of axis 0 share one expert's counted rows."""
    expert = tl.program_id(2).to(tl.int64)
    x += expert * capacity * 2 * WIDTH
    q += expert * capacity * WIDTH
    scale += expert * capacity * (WIDTH // 128)
    at = tl.program_id(1) * 1024 + tl.arange(0, 8)[:, None] * 128 + tl.arange(0, 128)
    for row in range(tl.program_id(0), tl.load(counts + expert), tl.num_programs(0)):
        gate = tl.load(x + row * 2 * WIDTH + at, at < WIDTH, 0).to(tl.float32)
        up = tl.load(x + (row * 2 + 1) * WIDTH + at, at < WIDTH, 0)
        store_groups(gate * tl.sigmoid(gate) * up, at < WIDTH, q, scale, row, 1, capacity, WIDTH)


@triton.jit
def tokens(x, ids, weights, q, scale, ids_out, weights_out, K: tl.constexpr, H: tl.constexpr):
    """Quantizes each token, and copies its routing."""
    token, slot = tl.program_id(0), tl.program_id(0) * K + tl.arange(0, 8)
    at = tl.program_id(1) * 1024 + tl.arange(0, 8)[:, None] * 128 + tl.arange(0, 128)
    values = tl.load(x + token * H + at, at < H, 0).to(tl.float32)
    store_groups(values, at < H, q, scale, token, H // 128, 1, H)
    own = (tl.arange(0, 8) < K) & (tl.program_id(1) == 0)
    tl.store(ids_out + slot, tl.load(ids + slot, own), own)
    tl.store(weights_out + slot, tl.load(weights + slot, own), own)


@triton.jit
def whole_rows(x, tokens, out, scale, WIDTH: tl.constexpr, ROOM: tl.constexpr):
    """Gathers a row, or without `tokens` applies SwiGLU. With a `scale`, it quantizes the row."""
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, ROOM)
    if tokens is not None:
        token = tl.load(tokens + row).to(tl.int64)
        values = tl.load(x + token * WIDTH + at, at < WIDTH, 0).to(tl.float32)
    else:
        gate = tl.load(x + row * 2 * WIDTH + at, at < WIDTH, 0).to(tl.float32)
        up = tl.load(x + (row * 2 + 1) * WIDTH + at, at < WIDTH, 0)
        values = gate * tl.sigmoid(gate) * up
    if scale is not None:
        size = tl.maximum(tl.max(tl.abs(values), 0), 1e-10) / 448
        tl.store(scale + row, size)
        values *= 1 / size
    tl.store(out + row * WIDTH + at, values.to(out.dtype.element_ty), at < WIDTH)
