"""What becomes of each of transformers' TrainingArguments, from 2.x on: see docs/reference/trainer-arguments.md."""

from dataclasses import dataclass
from typing import Any

from snugfit.errors import SettingsError

HONOURED, NEEDLESS, REFUSED = "honoured", "needless", "refused"


@dataclass(frozen=True)
class Fate:
    """For one that is refused, `text` gives the reason and the way on."""

    kind: str
    text: str = ""


def _all(kind: str, names: str, text: str = "") -> dict[str, Fate]:
    return dict.fromkeys(names.split(), Fate(kind, text))


RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "no_cuda": "use_cpu",
    "num_cores": "tpu_num_cores",
    "label_smoothing": "label_smoothing_factor",
    "push_to_hub_token": "hub_token",
    "push_to_hub_model_id": "hub_model_id",
    "activation_checkpointing": "gradient_checkpointing",
}

FATES = {
    **_all(
        HONOURED,
        """output_dir per_device_train_batch_size per_device_eval_batch_size num_train_epochs max_steps learning_rate
        lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio optim_args weight_decay adam_beta1 adam_beta2
        adam_epsilon optim_target_modules max_grad_norm label_smoothing_factor bf16 tf32 logging_strategy logging_steps
        logging_first_step logging_dir include_num_input_tokens_seen log_level disable_tqdm report_to run_name project
        trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
        prediction_loss_only eval_on_start eval_do_concat_batches include_for_metrics include_inputs_for_metrics
        batch_eval_metrics save_only_model save_strategy save_steps save_total_limit hub_token hub_private_repo
        hub_model_id hub_revision push_to_hub_organization load_best_model_at_end metric_for_best_model
        greater_is_better ignore_data_skip restore_callback_states_from_checkpoint full_determinism seed data_seed
        use_cpu use_cache dataloader_drop_last dataloader_num_workers dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context remove_unused_columns label_names
        skip_memory_metrics resume_from_checkpoint predict_with_generate generation_max_length generation_num_beams
        generation_config adafactor local_rank""",
    ),
    **{old: Fate(HONOURED, f"Same as `{new}`.") for old, new in RENAMED.items()},
    **_all(HONOURED, "do_train do_eval do_predict overwrite_output_dir", "Kept for your script to read."),
    **_all(
        HONOURED,
        "gradient_accumulation_steps",
        "Multiplies the effective batch size. The micro-batch size is chosen to fit the memory.",
    ),
    **_all(HONOURED, "tpu_num_cores", "Multiplies the effective batch size, on any hardware."),
    **_all(
        HONOURED,
        "gradient_checkpointing",
        "If it is not set, gradient checkpointing is still turned on when memory is short.",
    ),
    **_all(HONOURED, "fp16", "A CPU uses fp32 instead. T5 overflows in fp16, so it uses bf16 or fp32."),
    **_all(
        HONOURED,
        "optim",
        "`galore_adamw` and `galore_adamw_layerwise` use snugfit's own implementation of GaLore. A `*_layerwise` name "
        "updates each layer during the backward pass, with no clipping.",
    ),
    **_all(
        HONOURED,
        "group_by_length train_sampling_strategy length_column_name",
        "Rows are batched as in transformers, and predictions keep their order. `batch_rebalance` shuffles as usual.",
    ),
    **_all(HONOURED, "evaluate_during_training", "Same as `eval_strategy='steps'`."),
    **_all(HONOURED, "push_to_hub", "`save_model()` and `push_to_hub()` upload the model to the Hub."),
    **_all(HONOURED, "accelerator_config", "Each of its fields is listed separately."),
    **_all(HONOURED, "split_batches", "The batch size is not multiplied by the number of devices."),
    **_all(HONOURED, "memory", "Only in snugfit: the memory budget of each process, such as `2GiB`."),
    **_all(HONOURED, "fsdp sharded_ddp", "With several processes, FSDP2 fully shards the layers."),
    **_all(HONOURED, "fsdp_config", "Only `cpu_offload` is read. Each layer is a unit, and checkpoints are whole."),
    **_all(
        HONOURED,
        "deepspeed",
        "Its learning rate, clipping, schedule and offloading are used. FSDP2 takes the place of any ZeRO stage.",
    ),
    **_all(HONOURED, "mp_parameters", "Tensor parallelism or FSDP2 takes the place of SageMaker's library."),
    **_all(NEEDLESS, "fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap", "FSDP wraps each layer."),
    **_all(NEEDLESS, "sortish_sampler", "transformers does not use it either. Give `group_by_length`."),
    **_all(
        NEEDLESS,
        """auto_find_batch_size eval_accumulation_steps torch_empty_cache_steps activation_checkpointing_kwargs
        gradient_checkpointing_kwargs dataloader_pin_memory non_blocking""",
        "snugfit manages memory and transfers to the device itself.",
    ),
    **_all(
        NEEDLESS,
        """torch_compile torch_compile_backend torch_compile_mode torchdynamo use_liger_kernel liger_kernel_config
        jit_mode_eval use_ipex""",
        "snugfit uses its own padding-free forward pass and GPU kernels.",
    ),
    **_all(
        NEEDLESS,
        "fp16_opt_level fp16_backend half_precision_backend bf16_full_eval fp16_full_eval",
        "Training and evaluation both use torch's autocast, as set by `fp16` and `bf16`.",
    ),
    **_all(
        NEEDLESS,
        """ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend xpu_backend
        ddp_timeout average_tokens_across_devices eval_use_gather_object dispatch_batches even_batches
        gradient_accumulation_kwargs use_configured_state dataloader_in_order""",
        "The main process reads each batch and splits it among all processes, so each row counts once.",
    ),
    **_all(
        NEEDLESS,
        "log_on_each_node log_level_replica save_on_each_node",
        "Only the main process logs and saves.",
    ),
    **_all(NEEDLESS, "use_seedable_sampler", "The seed and the epoch always decide the order."),
    **_all(NEEDLESS, "enable_jit_checkpoint", "SIGTERM and Ctrl-C always save a checkpoint."),
    **_all(NEEDLESS, "logging_nan_inf_filter debug", "A loss or a gradient that is not finite ends the run."),
    **_all(NEEDLESS, "hub_strategy hub_always_push", "Checkpoints stay on this machine."),
    **_all(NEEDLESS, "save_safetensors", "Weights are always saved as safetensors."),
    **_all(
        NEEDLESS,
        """training_script use_mps_device tpu_metrics_debug use_legacy_prediction_loop ray_scope
        include_tokens_per_second""",
        "It has no effect on the result.",
    ),
    **_all(REFUSED, "neftune_noise_alpha", "snugfit adds no noise to embeddings. Leave it out."),
    **_all(REFUSED, "past_index", "No state passes from one batch to the next. Leave it out."),
    **_all(REFUSED, "model_parallel parallelism_config tp_size", "Use `snugfit train --shard tensor`."),
}

ACCELERATOR_FIELDS = (
    *("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking"),
    *("gradient_accumulation_kwargs", "use_configured_state"),
)


def notes_on(given: dict[str, Any]) -> list[str]:
    """`given` holds only those that differ from their defaults. Raises if one is refused."""
    needless: dict[str, list[str]] = {}
    for name in given:
        fate = FATES.get(name, Fate(NEEDLESS, "Unknown to this version of snugfit, and ignored."))
        if fate.kind == REFUSED:
            raise SettingsError(f"{name}={given[name]!r} is not supported. {fate.text}")
        if fate.kind == NEEDLESS:
            needless.setdefault(fate.text, []).append(name)
    return [f"Not needed: {', '.join(names)}. {text}" for text, names in needless.items()]


def devices_of(cores: int | None, split_batches: bool | None, present: int) -> int:
    """The number by which transformers would have multiplied the batch."""
    return 1 if split_batches else cores or present
