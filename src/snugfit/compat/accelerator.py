"""`trainer.accelerator`: what subclasses use of accelerate's `Accelerator`, on snugfit's device and processes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from transformers.utils import ModelOutput

from snugfit.compat.batches import like
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError


def over_tensors(change: Callable[..., Any], *values: Any) -> Any:
    """Over containers of the same form, which keep their types. Anything else is the first's."""
    first = values[0]
    if isinstance(first, Mapping):
        named = {name: over_tensors(change, *(value[name] for value in values)) for name in first}
        return type(first)(**named) if isinstance(first, ModelOutput) else like(first, named)
    if isinstance(first, list | tuple):
        parts = [over_tensors(change, *same) for same in zip(*values, strict=True)]
        return getattr(first, "_make", type(first))(parts)
    return change(*values) if isinstance(first, Tensor) else first


def moved(value: Any, device: torch.device) -> Any:
    return over_tensors(lambda tensor: tensor.to(device), value)


@dataclass
class _Offer:
    value: Any


@dataclass
class _Serving:
    """A process group's `gather`. Processes may get unequal numbers of batches, and only the leader saves, so one may
    be waiting for the rest while their script gathers. It then takes part, with nothing to offer."""

    gather: Callable[[Any], list[Any]]

    def __call__(self, value: Any) -> list[Any]:
        while True:
            values = self.gather(value)
            if isinstance(value, _Offer) or not any(isinstance(one, _Offer) for one in values):
                return values


class PreparedLoader(DataLoader[Any]):
    """A script that reads it gets its process's batches, on the device. snugfit reads it `whole`."""

    def __init__(self, whole: DataLoader[Any], accelerator: "ScriptAccelerator") -> None:
        vars(self).update(vars(whole), whole=whole, accelerator=accelerator)

    def __len__(self) -> int:
        batches = len(self.whole)
        return batches if self.accelerator.reads_whole else -(-batches // self.accelerator.num_processes)

    def __iter__(self) -> Any:
        return iter(self.whole) if self.accelerator.reads_whole else self._own()

    def _own(self) -> Iterator[Any]:
        """A process with no batch left repeats another's, which `gather_for_metrics` leaves out."""
        accelerator, batches = self.accelerator, iter(self.whole)
        try:
            while turn := list(islice(batches, accelerator.num_processes)):
                accelerator.has_filler = accelerator.process_index >= len(turn)
                yield moved(turn[0 if accelerator.has_filler else accelerator.process_index], accelerator.device)
        finally:
            accelerator.has_filler = False

    whole: DataLoader[Any]
    accelerator: "ScriptAccelerator"


class ScriptAccelerator:
    scaler = parallelism_config = deepspeed_plugin = None
    optimizer_step_was_skipped = is_fsdp2 = False
    # The trainer divides the loss, as the peer does.
    gradient_accumulation_steps = 1

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.sync_gradients, self.loss_scale = True, 1.0
        self.reads_whole = self.has_filler = False
        if self._group.size > 1 and not isinstance(self._group.gather, _Serving):
            vars(self._group)["gather"] = _Serving(self._group.gather)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"snugfit's trainer.accelerator has no {name!r}. The manual's page on Trainer scripts lists what it has."
        )

    @property
    def _group(self) -> ProcessGroup:
        return self._trainer.machine.process_group

    device = property(lambda self: self._trainer.machine.device.torch)
    num_processes = property(lambda self: self._group.size)
    process_index = property(lambda self: self._group.rank)
    local_process_index = property(lambda self: self._group.local_rank)
    is_main_process = property(lambda self: self._group.leads)
    is_local_main_process = property(lambda self: self._group.local_rank == 0)
    is_last_process = property(lambda self: self._group.rank == self._group.size - 1)
    use_distributed = property(lambda self: self._group.size > 1)
    mixed_precision = property(lambda self: self._trainer.machine.precision.replace("fp32", "no"))

    @property
    def distributed_type(self) -> str:
        """Equal to the member of accelerate's `DistributedType`."""
        kind = self.device.type.upper().replace("CUDA", "GPU")
        return "XLA" if kind == "XLA" else f"MULTI_{kind}" if self.use_distributed else "NO"

    @property
    def state(self) -> SimpleNamespace:
        names = """device num_processes process_index local_process_index is_main_process is_local_main_process
            mixed_precision distributed_type deepspeed_plugin"""
        return SimpleNamespace(fsdp_plugin=None, **{name: getattr(self, name) for name in names.split()})

    def backward(self, loss: Tensor, **options: Any) -> None:
        (loss if self.loss_scale == 1 else loss * self.loss_scale).backward(**options)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return nn.utils.clip_grad_norm_(parameters, max_norm * self.loss_scale, norm_type) / self.loss_scale

    def autocast(self) -> AbstractContextManager[Any]:
        machine = self._trainer.machine
        return machine.device.autocast(machine.precision)

    def no_sync(self, *models: Any, model: Any = None) -> AbstractContextManager[Any]:
        """The processes add up their gradients only at the end of a step."""
        return nullcontext()

    accumulate = no_sync

    def _offers(self, value: Any, counts: bool = True) -> list[Any]:
        """Those of the processes that have called this too."""
        sent = [over_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)] * counts
        found = [one for offer in self._group.gather(_Offer(sent)) if isinstance(offer, _Offer) for one in offer.value]
        return list(moved(found, self.device))

    def gather(self, tensor: Any) -> Any:
        return over_tensors(_joined, *self._offers(tensor)) if self.use_distributed else tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not self.use_distributed:
            return input_data
        found = self._offers(input_data, not self.has_filler)
        if use_gather_object or not _only_tensors(input_data):
            return [item for items in found for item in items]
        return over_tensors(_joined, *found)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def total(*tensors: Tensor) -> Tensor:
            summed = torch.stack(tensors).sum(0)
            return summed / len(tensors) if reduction == "mean" else summed

        return over_tensors(total, *self._offers(tensor))

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def pad(own: Tensor) -> Tensor:
            if not -own.dim() <= dim < own.dim():
                return own
            shape = list(own.shape)
            shape[dim] = max(self._offers(shape[dim])) - shape[dim]
            return torch.cat([own, own.new_full(shape, pad_index)][:: -1 if pad_first else 1], dim)

        return over_tensors(pad, tensor)

    def wait_for_everyone(self) -> None:
        self._offers(None)

    def main_process_first(self) -> Any:
        return self._trainer.args.main_process_first(local=False)

    def local_main_process_first(self) -> Any:
        return self._trainer.args.main_process_first(local=True)

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        return model if keep_torch_compile else getattr(model, "_orig_mod", model)

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        return (self.unwrap_model(model) if unwrap else model).state_dict()

    def save(self, obj: Any, f: Any) -> None:
        if self.is_main_process:
            torch.save(obj, f)

    def free_memory(self, *objects: Any) -> list[None]:
        self._trainer.machine.device.release()
        return [None] * len(objects)

    def prepare(self, *objects: Any) -> Any:
        prepared = tuple(map(self._prepared, objects))
        return prepared[0] if len(prepared) == 1 else prepared

    def _prepared(self, one: Any) -> Any:
        if isinstance(one, torch.optim.Optimizer) and self.use_distributed and one is not self._trainer.optimizer:
            raise SettingsError(
                "A second optimizer would see only its own process's gradients. Give its parameters to the trainer's "
                "optimizer as another group, or use one process."
            )
        if isinstance(one, DataLoader):
            return self.prepare_data_loader(one)
        return self.prepare_model(one) if isinstance(one, nn.Module) else one

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        stays = device_placement is False or getattr(model, "is_quantized", False)
        return model if stays else model.to(self.device)

    def prepare_data_loader(self, data_loader: DataLoader[Any]) -> PreparedLoader:
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        sampler = getattr(data_loader.batch_sampler, "sampler", data_loader.sampler)
        if isinstance(sampler, RandomSampler) and sampler.generator is None:
            sampler.generator = torch.Generator().manual_seed(self._trainer.args.seed)  # The same in each process.
        return PreparedLoader(data_loader, self)

    @contextmanager
    def reading_whole(self) -> Iterator[None]:
        """Also for a prepared loader inside one of the script's own."""
        before, self.reads_whole = self.reads_whole, True
        try:
            yield
        finally:
            self.reads_whole = before


def _joined(*tensors: Tensor) -> Tensor:
    return torch.cat([torch.atleast_1d(tensor) for tensor in tensors])


def _only_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_only_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor)
