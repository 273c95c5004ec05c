"""The optimizer that the arguments name, with the peer's groups, and the engine's update through it."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer_pt_utils import get_parameter_names
from transformers.trainer_utils import check_target_module_exists

from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError
from snugfit.optim import galore
from snugfit.optim.updater import Updater
from snugfit.runtime.offload import OffloadStore

_UNDECAYED = [r"bias", r"layernorm", r"rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]
# A key of the optimizer's groups. A checkpoint replaces those, so one that was trained without it goes on as it began.
LAYERWISE = "layerwise"
_KINDS = {"AdamW": "adamw", "Adam": "adamw", "Adafactor": "adafactor", "SGD": "sgd", "GaLore": "galore"}


def decayed_names(model: nn.Module) -> list[str]:
    return list(get_parameter_names(model, [nn.LayerNorm], _UNDECAYED))


def build(
    model: nn.Module, args: Any, decayed: set[str], given: Any, note: Callable[[str], None]
) -> torch.optim.Optimizer:
    """`given` is a class and its keywords, if the script has them."""
    name = getattr(args.optim, "value", args.optim)
    if given is None and name.endswith("_layerwise"):
        whole = copy.copy(args)
        whole.optim = type(args.optim)(name.removesuffix("_layerwise"))
        optimizer = build(model, whole, decayed, given, note)
        for group in optimizer.param_groups:
            group[LAYERWISE] = True
        return optimizer
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for name, weight in trained if (name in decayed) == decays], "weight_decay": decay}
        for decays, decay in ((True, args.weight_decay), (False, 0.0))
    ]
    if given is None and name in ("adamw_torch", "adamw_torch_fused"):
        fused = all(
            weight.is_floating_point() and weight.is_contiguous() and weight.device.type != "xla"
            for _, weight in trained
        )
        betas = args.adam_beta1, args.adam_beta2
        return torch.optim.AdamW(groups, args.learning_rate, betas, args.adam_epsilon, fused=fused)
    if given is None and name == "galore_adamw":
        return _galore(model, args, groups)
    if given is None and re.search("lomo|schedule_free", name):
        raise SettingsError(
            f"optim={name!r} needs a training loop of its own, which snugfit does not have. Give galore_adamw, "
            "adafactor or adamw_torch."
        )
    kind, options = given or transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
    options = dict(options)
    return kind(options.pop("params", groups), **options)


def _galore(model: nn.Module, args: Any, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    targets = args.optim_target_modules or "all-linear"
    projected: set[Tensor] = {
        part.weight
        for name, part in model.named_modules()
        if isinstance(part, nn.Linear) and (targets == "all-linear" or check_target_module_exists(targets, name))
    }
    options = dict(re.findall(r"(\w+)\s*=\s*([^,\s]+)", args.optim_args or ""))
    rank, every = int(options.pop("rank", 128)), int(options.pop("update_proj_gap", 200))
    scale = float(options.pop("scale", galore.SCALE))
    if not projected or options not in ({}, {"proj_type": "std"}):
        raise SettingsError(
            "GaLore needs optim_target_modules that are linear layers. Its optim_args may be only rank, "
            "update_proj_gap and scale."
        )
    groups = [group | {"lr": args.learning_rate} for group in groups]
    return galore.GaLore(groups, projected, rank, every, scale)


def kind_of(optimizer: torch.optim.Optimizer) -> str | None:
    """snugfit's name for one whose state it can offload."""
    is_known = type(optimizer).__module__.startswith(("torch.", "transformers.", "snugfit."))
    return _KINDS.get(type(optimizer).__name__) if is_known else None


class ScriptUpdater(Updater):
    """The script's scheduler sets the rates. `tell` takes the name of a callback's event."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        offload_store: OffloadStore,
        process_group: ProcessGroup,
        tell: Callable[[str], None],
    ) -> None:
        super().__init__(model, optimizer, 0, offload_store, process_group=process_group)
        self._model = model
        self._tell = tell
        # A callback may thaw a weight, and a loss may have weights of its own.
        others = {weight for group in optimizer.param_groups for weight in group["params"]} - set(model.parameters())
        self.parameters = dict(model.named_parameters()) | {f"other-{id(weight)}": weight for weight in others}
        self._offloaded_keys = {weight: set() for weight in self.parameters.values()}

    def clear_gradients(self, *, keep: bool) -> None:
        """The optimizer may lack some of the weights."""
        for weight in self.parameters.values():
            if not (keep and weight.requires_grad):
                weight.grad = None
            elif weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            else:
                weight.grad.zero_()

    def update(self, lr: float, gradient_factor: float = 1.0) -> None:
        self._tell("on_pre_optimizer_step")
        self._step(gradient_factor)
        self._tell("on_optimizer_step")

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own, with what is offloaded."""
        stored = self._optimizer.state_dict()
        for number, weight in enumerate(weight for group in self._optimizer.param_groups for weight in group["params"]):
            if shelved := {
                key: self._offload_store.get((id(weight), key)) for key in self._offloaded_keys.get(weight, ())
            }:
                stored["state"][number] = stored["state"].get(number, {}) | shelved
        return stored

    def finish(self) -> None:
        self.clear_gradients(keep=False)
        vars(self._optimizer).pop("grad_scale", None)
        for weight, names in self._offloaded_keys.items():
            self._optimizer.state[weight].update({name: self._offload_store.get((id(weight), name)) for name in names})
