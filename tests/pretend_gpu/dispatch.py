"""Runs each operator on a device's tensors on the host, and holds it to the device's rules."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.memory import on_device, on_host, shim
from tests.pretend_gpu.operators import compute
from tests.pretend_gpu.state import card

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
METADATA = {"_unsafe_view", "unsafe_split", "is_same_size", "_has_compatible_shallow_copy_type", "is_set_to", "set_"}
METADATA |= {"unsqueeze_", "squeeze_", "t_", "transpose_", "as_strided_", "detach_"}
# The host needs their result, or the size of it.
SYNCS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


def mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)([mapped(function, part) for part in value])
    return function(value) if isinstance(value, Tensor) else value


@cache
def _written(func):
    arguments = enumerate(func._schema.arguments)
    return [(place, own.name) for place, own in arguments if own.alias_info and own.alias_info.is_write]


def _device(func, name, args, kwargs, tensors):
    """Where the result goes, once it is clear that a real device would take these operands."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    target = kwargs.get("device") or (args[0].device if name == "copy_" else next(iter(devices)))
    if name in ("_to_copy", "copy_"):
        _copy(args[name == "copy_"], target, kwargs.get("non_blocking") or args[2:] == (True,))
    elif name in INDEXING and not args[0].is_cpu:
        if any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1])):
            card.sync("indexing by a mask or by the host")
    elif "device" not in kwargs and (len(devices) > 1 or any(tensor.is_cpu and tensor.dim() for tensor in tensors)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
    if name in SYNCS or (name == "repeat_interleave" and "output_size" not in kwargs):
        card.sync(name)
    return torch.device(target.type, shim.get_current()) if target.type != "cpu" and target.index is None else target


def _copy(source, target, is_lazy):
    # A graph would copy again from memory that the host has since reused.
    if source.is_cpu != (target.type == "cpu") and (card.capture or not (source.is_cpu and is_lazy)):
        card.sync("copy to the device" if source.is_cpu else "copy to the host")


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or name in METADATA:
            return func(*args, **kwargs)
        if name in ("is_pinned", "_pin_memory"):
            return name == "_pin_memory" and args[0].clone()
        tensors = tensors_in([*args, *kwargs.values()])
        stays = getattr(kwargs.get("device"), "type", "cpu") in ("cpu", "meta")
        if stays and all(tensor.is_cpu or tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs | ({"pin_memory": False} if kwargs.get("pin_memory") else {}))
        device = _device(func, name, args, kwargs, tensors)
        card.ops.add(func)
        result = self._run(func, name, args, kwargs, tensors, device)
        if any(tensor.dtype == torch.float64 and not tensor.is_cpu for tensor in tensors_in(result)):
            card.doubles.add(name)
        return result

    def _run(self, func, name, args, kwargs, tensors, device):
        hosts = {id(tensor): on_host(tensor) for tensor in tensors}
        given = {id(hosts[id(tensor)]): tensor for tensor in tensors}
        down = partial(mapped, lambda tensor: hosts[id(tensor)])
        options = {key: torch.device("cpu") if key == "device" else down(value) for key, value in kwargs.items()}
        work = partial(compute, func, down(args), options)
        if name in ALLOCATIONS:
            found = work()
            found.fill_(torch.nan if found.is_floating_point() and card.runs_kernels else 0)
        elif card.capture:
            written = tensors_in(
                [args[place] if place < len(args) else kwargs.get(key) for place, key in _written(func)]
            )
            found = card.capture.record(work, tensors, written, device)
            if written and found is None:
                return (written[0] if len(written) == 1 else tuple(written)) if func._schema.returns else None
        else:
            card.launches[name] += name != "_local_scalar_dense"
            found = work()
        return mapped(partial(self._result, given, device), found)

    def _result(self, given, device, host):
        if id(host) in given:
            assert given[id(host)].shape == host.shape, "the pretend GPU cannot resize a tensor"
            return given[id(host)]
        if device.type == "cpu":
            return host
        tensor = on_device(host, device)
        if card.capture:
            card.capture.adopt(host)
        card.check_memory()
        return tensor
