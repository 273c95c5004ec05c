"""DeepSpeed's ZeRO: stage 1 cuts up the optimizer's state, 2 the gradients too, and 3 the weights too."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.config import Execution, Recipe
from snugfit.distributed.process_group import ProcessGroup
from snugfit.models.adapters import rate_factors
from snugfit.models.layers import own_weights
from snugfit.models.source import Model
from snugfit.optim.updater import Updater
from snugfit.runtime.device import Device
from snugfit.runtime.offload import HostOffloadStore
from snugfit.sharding.stored import StoredWeights
from snugfit.utils import extras

_MOMENTS = ("exp_avg", "exp_avg_sq")
# Its defaults are over ten times this, which a small device cannot spare.
_BUCKET = 2**24


class ZeroUpdater(Updater):
    """DeepSpeed sums, clips and updates in one call, so a gradient's norm is known only after its update."""

    is_sharded = True

    def __init__(
        self, model: Model, stored: StoredWeights, recipe: Recipe, execution: Execution, device: Device,
        process_group: ProcessGroup,
    ) -> None:  # fmt: skip
        rates = rate_factors(model, recipe)
        super().__init__(
            model, recipe.optimizer, recipe.weight_decay, HostOffloadStore(), process_group=process_group, factors=rates
        )
        os.environ.update(LOCAL_RANK=str(process_group.local_rank), DS_ACCELERATOR=device.kind)
        self._moments = _MOMENTS if recipe.optimizer == "adamw" else ()
        self.loss_factor, self._cuts_weights = process_group.size, execution.shard == "zero3"
        # DeepSpeed calls torch's collectives by their older names, in every step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
        with redirect_stdout(sys.stderr):
            self._library = extras.require("deepspeed", "deepspeed", f"--shard {execution.shard}")
            self._library.utils.logger.setLevel(logging.ERROR)
            config = _config(recipe, execution)
            for layer, weights in own_weights(model).items():
                for weight in weights:
                    stored.put_back(weight)
                if self._cuts_weights:
                    self._library.zero.Init(layer, dtype=torch.float32, config_dict_or_path=config)
            self._engine = self._library.initialize(model=model, optimizer=self._optimizer, config=config)[0]

    def offload(self, offload: bool) -> None:
        """That is settled when the model is sharded."""

    def allocate(self, offload: bool) -> None:
        """A backward pass with no weight has come first."""
        self.update(lr=0.0)
        self._count_from(0)
        # Stages 1 and 2 look for the state when only the first group of weights has any.
        if relink := getattr(self._engine.optimizer, "_relink_hp_params_optimizer_state", None):
            relink()

    def release(self) -> None:
        """Its state holds the only exact copy of the weights."""

    def clear_gradients(self, *, keep: bool) -> None:
        """Its update does that."""

    def differentiate(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def sharing_rows(self) -> AbstractContextManager[None] | None:
        return None if self._cuts_weights else nullcontext()

    def reduce(self) -> float:
        return 0.0

    def update(self, lr: float, gradient_factor: float = 1.0) -> None:
        self._set_rate(lr)
        self._engine.step()

    def latest_norm(self, reduced: float) -> float:
        return float(self._engine.get_global_grad_norm())

    def whole(self, tensor: Tensor) -> Tensor:
        return self._library.utils.safe_get_full_fp32_param(tensor) if isinstance(tensor, nn.Parameter) else tensor

    def shape_of(self, target: Any) -> torch.Size:
        return getattr(target, "ds_shape", target.shape)

    def assign(self, target: Tensor, tensor: Tensor) -> None:
        tensor = tensor.to(self._engine.device)
        with self._library.zero.GatheredParameters([target], modifier_rank=0):
            super().assign(target, tensor)
        if isinstance(target, nn.Parameter):
            self._library.utils.safe_set_full_fp32_param(target, tensor)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.parameters.items() if self._moments else ():
            yield f"{name}/step", next(iter(self._optimizer.state.values()))["step"]
            for key in self._moments:
                yield f"{name}/{key}", self._library.utils.safe_get_full_optimizer_state(weight, key)

    def restore(self, name: str, tensor: Tensor) -> None:
        owner, _, key = name.rpartition("/")
        if key == "step":
            self._count_from(int(tensor))
        else:
            moved = tensor.to(self._engine.device)
            self._library.utils.safe_set_full_optimizer_state(self.parameters[owner], moved, key)

    def _count_from(self, step: int) -> None:
        for state in self._optimizer.state.values():
            if "step" in state:
                state["step"].fill_(step)


def _config(recipe: Recipe, execution: Execution) -> dict[str, Any]:
    stage, host = int(str(execution.shard)[-1]), {"device": "cpu" if execution.offload else "none"}
    zero = {"stage": stage, "overlap_comm": False, "offload_optimizer": host, "reduce_bucket_size": _BUCKET}
    return {
        "train_micro_batch_size_per_gpu": 1,
        # The number of micro-batches differs from step to step.
        "managed_gradient_accumulation": False,
        # Left out, it would clip at 1.
        "gradient_clipping": recipe.clip_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero | ({"offload_param": host} if stage == 3 else {"allgather_bucket_size": _BUCKET}),
    }
