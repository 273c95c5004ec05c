"""Which of the peer's methods a script has replaced, and how to call one that was written for an older release."""

import inspect
from collections.abc import Callable
from typing import Any

from snugfit.errors import SettingsError, listing

# The peer calls these, or once did. An override would be passed over in silence.
NOT_CALLED = (
    *("_inner_training_loop", "_init_training_state", "_prepare_for_training", "_run_epoch", "_finalize_training"),
    *("_training_step", "prediction_loop", "set_initial_training_values", "get_resumed_dataloader", "_validate_args"),
    *("_clip_grad_norm", "_get_grad_norm", "_mixed_mesh_grad_norm", "_has_mixed_mesh_grads", "_track_num_input_tokens"),
    *("create_accelerator_and_postprocess", "_build_accelerator_args", "_move_model_to_device"),
    *("_prepare_context_parallel_inputs", "get_sp_size", "get_cp_size", "get_tp_size", "_update_auto_batch_size"),
    *("_defer_fsdp_gradient_reduction", "_sync_replicated_trainable_parameters", "_tune_save_checkpoint"),
    *("_load_scaler", "_load_callback_state", "_issue_warnings_after_load"),
    *("init_hf_repo", "_push_from_checkpoint", "_finish_current_push"),
)
# These get a batch on its way to the model, in training and in evaluation.
AROUND_THE_MODEL = (
    *("_prepare_inputs", "_prepare_input", "compute_loss_context_manager", "autocast_smart_context_manager"),
    "_get_num_items_in_batch",
)


def overridden(trainer: object, *names: str) -> list[str]:
    """By a subclass, or on the instance."""
    return [
        name
        for name in names
        if name in vars(trainer) or not getattr(getattr(trainer, name), "__module__", "").startswith("snugfit.")
    ]


def refuse_uncalled(trainer: object) -> None:
    if names := [name for name in NOT_CALLED if hasattr(trainer, name)]:
        raise SettingsError(
            f"{type(trainer).__name__} overrides {listing(names)}, which snugfit's loop does not call. "
            "Move that code to training_step, compute_loss, get_train_dataloader or a callback."
        )


def call(method: Callable[..., Any], **given: Any) -> Any:
    """`given` are the arguments of today's signature, in order. The method gets those that it takes."""
    taken = inspect.signature(method).parameters.values()
    names = [one.name for one in taken if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    kinds, values = {one.kind for one in taken}, list(given.values())
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return method(*values)
    if inspect.Parameter.VAR_KEYWORD in kinds:
        return method(*values[: len(names)], **dict(list(given.items())[len(names) :]))
    if all(one.name in given for one in taken):
        return method(**{one.name: given[one.name] for one in taken})
    return method(*values[: len(names)])
