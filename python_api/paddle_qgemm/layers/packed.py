"""A packed weight as the state of a layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import paddle
from paddle import nn
from paddle.base import core

from .. import formats
from ..formats import checks
from ..operators.arguments import check_dtype, check_shape, contiguous, integer
from ..operators.gemm import sm_limit
from ..operators.tensors import as_bytes, dtype_name, to_numpy, to_paddle
from ..operators.weight import Loading, PackedWeight
from ..storage.parts import Entry
from ..storage.shards import Shard
from . import migration, state

BIAS_DTYPES = ("float32", "bfloat16", "float16")
_HOLDERS = "_qgemm_holders"


class UncastLayer(nn.Layer):
    """Moves with a model but keeps its dtypes: `model.to(dtype=...)` casts even integer buffers."""

    def _apply(self, func: Callable[..., Any], device: Any, dtype: Any, *rest: Any) -> None:
        super()._apply(func, device, None, *rest)


class SmLimit:
    """Gives a layer the one option that may change between its calls."""

    _max_sms: int | None
    _fixed_options: str
    _options: str  # the operator's attribute

    @property
    def max_sms(self) -> int | None:
        """The most SMs that the GEMMs occupy, or None for all. It may be set between calls."""
        return self._max_sms

    @max_sms.setter
    def max_sms(self, max_sms: int | None) -> None:
        options = f"{self._fixed_options} max_sms={sm_limit(max_sms)}"
        # Layer.__setattr__ takes microseconds, and an engine may come here before every call.
        self.__dict__.update(_max_sms=max_sms, _options=options)


class PackedLayer(UncastLayer):
    """Holds a weight's tensors and its bias as buffers, without copying them.

    Attributes:
        entry: that of its weight. To a layer, a shard is a whole weight.
    """

    entry: Entry
    _awaited: dict[str, tuple[list[int], str]]  # the shape and dtype of what is still to be loaded
    _device: Any = None  # where that goes
    _loading: Loading | None = None  # so that `save_model` too knows a part from the whole

    def __init__(self, weight: PackedWeight, bias: paddle.Tensor | None) -> None:
        super().__init__()
        self.hold(weight, bias)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(migration.packed_layer(fields))
        for key, buffer in self._buffers.items():  # a pickle drops the names of tensors
            if key in state.KEYS:
                buffer.name = state.marked(buffer.name, self._mark)

    def hold(self, weight: PackedWeight, bias: paddle.Tensor | None) -> None:
        """Take this weight and bias in place of any others."""
        entry = replace(weight.entry, options=None)
        if not entry.shard.is_whole():
            entry = replace(entry, shard=Shard.whole(entry.shape), sources=())
        tensors = {**weight.tensors, "bias": bias}
        self.entry, self._awaited, self._mark = entry, {}, state.mark_of(entry, bias is not None)
        self._loading = weight.loading
        for key in state.KEYS:
            self._drop(key)
            setattr(self, key, None)
            if (tensor := tensors.get(key)) is not None:
                dtype = "uint8" if key == "data" else dtype_name(tensor.dtype)
                self._awaited[key] = list(tensor.shape), dtype
        for key, tensor in tensors.items():
            if tensor is not None and tensor._is_initialized():
                self._keep(key, tensor)

    @property
    def format(self) -> str:
        return self.entry.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def has_bias(self) -> bool:
        """Whether it has a bias, or is to be loaded with one."""
        return "bias" in self._buffers or "bias" in self._awaited

    @property
    def weight(self) -> PackedWeight:
        """The weight, sharing this layer's memory."""
        if self._awaited:
            raise self._unloaded()
        layout = formats.get(self.format).layout(self.shape)
        tensors = {key: self._buffers[key] for key in layout}
        tensors["data"] = tensors["data"].view(getattr(paddle, layout["data"].dtypes[0]))
        setattr(tensors["data"], _HOLDERS, _holders_of(self.data))
        bias = self.bias if len(self.shape) == 3 else None
        weight = PackedWeight(self.format, self.shape, tensors, self.entry, bias)
        weight.loading = self._loading
        return weight

    def operands(self) -> tuple[Any, ...]:
        """Return data, meta, scale and bias. Those that the layer lacks are None."""
        if self._awaited:
            raise self._unloaded()
        if not paddle.in_dynamic_mode():  # reading the attribute puts a buffer into the graph
            return self.data, self.meta, self.scale, self.bias
        buffers = self._buffers  # Layer.__getattr__ takes most of a microsecond for each
        return buffers["data"], buffers.get("meta"), buffers["scale"], buffers.get("bias")

    def extra_repr(self) -> str:
        return f"format={self.format}, shape={list(self.shape)}"

    def _apply(self, func: Callable[..., Any], device: Any, *rest: Any) -> None:
        if self._awaited and device is not None:
            self._device = device
        super()._apply(func, device, *rest)

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        """Every model's `state_dict` and `set_state_dict` come here; the second uses no hooks."""
        arguments = include_sublayers, structured_name_prefix, include_non_persistable_buffer
        tensors = super()._state_dict_impl(destination, *arguments, use_hook, keep_vars)
        if not use_hook:
            self._check_fit(state.being_loaded(), structured_name_prefix)
        for key in state.KEYS:
            name = structured_name_prefix + key
            if key in self._awaited:
                tensors[name] = placeholder(*self._awaited[key])
                tensors[name].name = self._name_of(key)
            elif key in self._buffers and name in tensors and not (use_hook and keep_vars):
                tensors[name] = self._buffers[key].detach()
                tensors[name].name = self._buffers[key].name
            else:
                continue
            if not use_hook:
                tensors[name].set_value = partial(self._load, name, key)
        return tensors

    def _check_fit(self, incoming: Mapping[str, Any], prefix: str) -> None:
        """Refuse before anything is written. Paddle would skip what does not fit, and go on."""
        shapes = {key: buffer.shape for key, buffer in self._buffers.items() if buffer is not None}
        shapes |= {key: shape for key, (shape, _) in self._awaited.items()}
        if f"{prefix}weight" in incoming and f"{prefix}data" not in incoming:
            raise ValueError(
                f"{prefix}weight of the state dict is not packed, and this layer is; load it "
                "before quantize_model, or convert it and use load_model"
            )
        for key in state.KEYS:
            if (value := incoming.get(name := prefix + key)) is not None:
                state.check_fit(name, value, self._mark, shapes.get(key), self._dtypes_of(key))

    def _dtypes_of(self, key: str) -> Sequence[str]:
        layout = formats.get(self.format).layout(self.shape)
        dtypes = {key: spec.dtypes for key, spec in layout.items()}
        return (dtypes | {"data": ("uint8",), "bias": BIAS_DTYPES}).get(key, ())

    def _load(self, name: str, key: str, value: Any) -> None:
        """Write in place, unless that would round the value or change another layer."""
        state.check_mark(name, value, self._mark)
        if isinstance(value, paddle.Tensor) and not value._is_initialized():
            raise ValueError(f"{name} of the state dict has no value: its layer was never loaded")
        buffer, entry = self._buffers.get(key), self.entry
        # How the old values were chosen says nothing of the new.
        self.entry = replace(entry, method=None, error=None, output_error=None, refused_error=None)
        if buffer is not None:
            is_shared = any(layer is not self for layer in _holders_of(buffer))
            if not is_shared and dtype_name(buffer.dtype) == dtype_name(value.dtype):
                buffer.set_value(value)
                return
        tensor = to_paddle(to_numpy(value), self._device if buffer is None else buffer.place)
        check_dtype(name, tensor, *self._dtypes_of(key))
        self._keep(key, tensor)

    def _keep(self, key: str, tensor: Any) -> None:
        # As plain bytes: FP8 would come back from paddle.save as int8, and then be refused.
        buffer = (as_bytes(tensor) if key == "data" else tensor).detach()
        buffer.name = self._name_of(key)
        self._drop(key)
        setattr(buffer, _HOLDERS, _holders_of(tensor))
        _holders_of(buffer).add(self)
        self._awaited.pop(key, None)
        self.register_buffer(key, buffer)
        if not self._awaited:
            self._device = None  # a place cannot be pickled

    def _drop(self, key: str) -> None:
        self.__dict__.pop(key, None)
        if (buffer := self._buffers.pop(key, None)) is not None:
            _holders_of(buffer).discard(self)

    def _name_of(self, key: str) -> str:
        """A saved model tells tensors apart by name."""
        return state.marked(f"{self.full_name()}.{key}", self._mark)

    def _unloaded(self) -> RuntimeError:
        return RuntimeError(
            f"{self.full_name()} has no {' or '.join(self._awaited)} yet; fill it with load_model "
            "or set_state_dict"
        )


def _holders_of(tensor: paddle.Tensor) -> WeakSet[PackedLayer]:
    """Return the layers that were built from this tensor, and so share its memory."""
    return tensor.__dict__.setdefault(_HOLDERS, WeakSet())


def placeholder(shape: Sequence[int], dtype: str = "float32") -> paddle.Tensor:
    """Return a tensor that has a shape and a dtype, but no memory."""
    dense = core.VarDesc.VarType.DENSE_TENSOR
    return core.eager.Tensor(getattr(paddle, dtype), list(shape), "", dense, True)


def empty_weight(format: str, shape: Sequence[int], *axes: str) -> PackedWeight:
    """Return a weight of placeholders. Its layer refuses to run until it is loaded."""
    if not isinstance(shape, Sequence) or len(shape) != len(axes):
        raise ValueError(f"shape must be ({', '.join(axes)}); got {shape!r}")
    shape = tuple(integer("shape", size) for size in shape)
    checks.check_shape("shape", shape)
    layout = formats.get(format).layout(shape)
    tensors = {key: placeholder(spec.shape, spec.dtypes[0]) for key, spec in layout.items()}
    return PackedWeight(format, shape, tensors)


def checked_bias(name: str, bias: Any, *shape: int) -> paddle.Tensor | None:
    if bias is None:
        return None
    check_shape(name, bias, *shape)
    check_dtype(name, bias, *BIAS_DTYPES)
    return contiguous(name, bias)


def weight_shape(name: str, weight: Any, *axes: str) -> tuple[int, ...]:
    """Return the shape of a packed weight that must have the named axes."""
    if not isinstance(weight, PackedWeight):
        raise TypeError(
            f"{name} must be a PackedWeight, as pack_weight returns; got {type(weight).__name__}"
        )
    if len(weight.shape) != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]; got {list(weight.shape)}")
    return weight.shape
