"""DeepEP's `Buffer` over gloo, written from the layouts that Paddle's deep_ep/buffer.py documents.

It refuses other dtypes and shapes. What it returns holds NaN until its event has been waited for
or its hook called, and so do the rows that it leaves undefined.
"""

from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist

from support import reference
from support.numbers import BF16, BLOCK, FP8, FP32
from support.tensors import download, overwrite, upload


def read(tensor, dtype, *shape):
    assert tensor.is_contiguous() and tuple(tensor.shape) == shape, (tensor.shape, shape)
    array = download(tensor)
    assert array.dtype == dtype, array.dtype
    return array


def arriving(*arrays):
    """Returns tensors of NaN, and the function that fills them with the arrays."""
    tensors = [upload(np.full_like(array, np.nan)) for array in arrays]

    def arrive():
        for tensor, array in zip(tensors, arrays, strict=True):
            if array.size:
                overwrite(tensor, array)

    return tensors, arrive


def column_major(tensor):
    """Views [E, K, M] as [E, M, K]."""
    experts, k, m = tensor.shape
    return paddle.as_strided(tensor, [experts, m, k], [k * m, 1, m])


def event(wait=None):
    return SimpleNamespace(current_stream_wait=wait)


def _no_bytes(*_):
    return 0


class Buffer:
    get_low_latency_rdma_size_hint = staticmethod(_no_bytes)
    set_num_sms = clean_low_latency_buffer = _no_bytes
    capture = staticmethod(event)

    @staticmethod
    def get_dispatch_config(ranks):
        return SimpleNamespace(
            get_nvl_buffer_size_hint=_no_bytes, get_rdma_buffer_size_hint=_no_bytes
        )

    get_combine_config = get_dispatch_config

    def __init__(self, group, *sizes, **options):
        self.group = group

    def _from_all(self, value):
        dist.all_gather_object(values := [], value, self.group)
        return values

    def _own_experts(self, experts):
        each = experts // self.group.world_size
        return range(self.group.rank * each, (self.group.rank + 1) * each)

    def get_dispatch_layout(self, topk_idx, experts, **_):
        return None, None, np.zeros(experts), None, event()

    def dispatch(self, x, topk_idx, topk_weights, num_tokens_per_expert, expert_alignment, **_):
        is_fp8, (tokens, k) = isinstance(x, tuple), topk_idx.shape
        hidden = (x[0] if is_fp8 else x).shape[1]
        if is_fp8:
            own = read(x[0], FP8, tokens, hidden), read(x[1], FP32, tokens, hidden // BLOCK)
        else:
            own = (read(x, BF16, tokens, hidden),)
        routing = read(topk_idx, np.int64, tokens, k), read(topk_weights, FP32, tokens, k)
        sent = self._from_all([*own, *routing])
        *values, ids, weights = map(np.concatenate, zip(*sent, strict=True))
        own = self._own_experts(len(num_tokens_per_expert))
        is_own = np.isin(ids, own)
        rows = np.flatnonzero(is_own.any(axis=1))
        counts = [-(-(ids == e).sum() // expert_alignment) * expert_alignment for e in own]
        ids, weights = np.where(is_own, ids - own.start, -1), weights * is_own
        (*values, weights), arrive = arriving(*(array[rows] for array in (*values, weights)))
        handle = rows, np.cumsum([0, *(len(arrays[0]) for arrays in sent)]), hidden
        received = tuple(values) if is_fp8 else values[0]
        return received, upload(ids[rows]), weights, counts, handle, event(arrive)

    def combine(self, x, handle, **_):
        """Adds the rows of each token, without weights."""
        rows, starts, hidden = handle
        total = np.zeros((starts[-1], hidden), FP32)
        for their_rows, y in self._from_all((rows, read(x, BF16, len(rows), hidden))):
            total[their_rows] += y
        rank = self.group.rank
        (y,), arrive = arriving(total[starts[rank] : starts[rank + 1]].astype(BF16))
        return y, None, event(arrive)

    def low_latency_dispatch(self, x, topk_idx, _, most_tokens, experts, *, use_fp8, **options):
        (tokens, hidden), k = x.shape, topk_idx.shape[1]
        assert options["return_recv_hook"] and tokens <= most_tokens
        sent = self._from_all((read(x, BF16, tokens, hidden), read(topk_idx, np.int64, tokens, k)))
        x, ids = map(np.concatenate, zip(*sent, strict=True))
        own, capacity = self._own_experts(experts), most_tokens * len(sent)
        codes = np.full((len(own), capacity, hidden), np.nan, FP8 if use_fp8 else BF16)
        scales = np.full((len(own), hidden // BLOCK, capacity), np.nan, FP32)
        rows = {e: np.flatnonzero((ids == e).any(axis=1))[::-1] for e in own}  # in no set order
        for index, chosen in enumerate(rows.values()):
            fp8, block_scales = reference.quantize(x[chosen], "block")
            codes[index, : len(chosen)] = fp8 if use_fp8 else x[chosen]
            scales[index, :, : len(chosen)] = block_scales.T
        counts = upload(np.array([len(chosen) for chosen in rows.values()], np.int32))
        handle = rows, sum(len(theirs) for theirs, _ in sent[: self.group.rank]), codes.shape
        (codes, scales), arrive = arriving(codes, scales)
        return (codes, column_major(scales)) if use_fp8 else codes, counts, handle, event(), arrive

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **_):
        """Adds the rows of each token, with its weights."""
        rows, first, shape = handle
        ids = download(topk_idx)
        weights = read(topk_weights, FP32, *ids.shape)
        outputs = {
            (expert, token): row
            for their_rows, y in self._from_all((rows, read(x, BF16, *shape)))
            for (expert, tokens), matrix in zip(their_rows.items(), y, strict=True)
            for token, row in zip(tokens, matrix, strict=False)
        }
        total = np.zeros((len(ids), shape[-1]), FP32)
        for (token, slot), expert in np.ndenumerate(ids):
            total[token] += weights[token, slot] * outputs[expert, first + token].astype(FP32)
        (y,), arrive = arriving(total.astype(BF16))
        return y, event(), arrive
