"""Which `checkpoint-N` folders a script's run has, and which of them is the best."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from snugfit.compat import storage
from snugfit.compat.optimizers import ScriptUpdater
from snugfit.errors import FolderError, SettingsError, TrainingError, listing
from snugfit.utils import files


def to_resume(given: Any, model_path: Any, output_dir: str) -> Path | None:
    """In transformers 2, `model_path` was often only the model that the script had loaded."""
    if model_path and Path(model_path, "optimizer.pt").is_file():
        return Path(model_path)
    if given is True:
        given = Path(output_dir).is_dir() and get_last_checkpoint(output_dir)
        if not given:
            raise FolderError(
                f"{output_dir} has no checkpoint. Leave out resume_from_checkpoint to start from the beginning."
            )
    return Path(given) if given else None


def require_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.write_text(trial := folder / ".snugfit-trial", "")
        files.remove(trial)
    except OSError as error:
        raise FolderError(f"Cannot save in {folder}: {error}. Give another output_dir.") from None


def best_metric(args: Any, metrics: dict[str, Any]) -> Any:
    name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    if name not in metrics:
        raise SettingsError(
            f"metric_for_best_model is {name}, which evaluation does not compute. Give one of {listing(metrics)}."
        )
    return metrics[name]


def follows_metric(scheduler: Any) -> bool:
    return type(scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR")


def judge(trainer: Any, metrics: dict[str, Any]) -> None:
    """On a tie the earlier weights stay the best, as in the peer."""
    args, state = trainer.args, trainer.state
    if args.metric_for_best_model is None:
        return
    score, sign = best_metric(args, metrics), 1 if args.greater_is_better else -1
    if follows_metric(trainer.lr_scheduler):
        trainer.lr_scheduler.step(score)
    is_best = state.best_metric is None or sign * score > sign * state.best_metric
    if is_best:
        state.best_metric, state.best_global_step = score, state.global_step
    if args.save_strategy == "best":
        trainer.control.should_save = is_best
    elif is_best and args.load_best_model_at_end:
        trainer.control.should_save = True


def save(trainer: Any, updater: ScriptUpdater, own: dict[str, Any]) -> Path:
    """It is written aside, so a folder of that name is always whole."""
    args, state = trainer.args, trainer.state
    folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
    if state.best_global_step == state.global_step:
        state.best_model_checkpoint = str(folder)
    state.stateful_callbacks = TrainerState(
        stateful_callbacks=[*_stateful(trainer), trainer.control]
    ).stateful_callbacks

    def write() -> None:
        aside = files.aside_of(folder)
        try:
            files.remove(aside)
            trainer.save_model(str(aside), _internal_call=True)
            if not args.save_only_model:
                storage.save_progress(aside, updater.state_dict(), trainer.lr_scheduler, own)
            state.save_to_json(str(aside / storage.STATE))
            files.remove(folder)
            files.publish(aside, folder)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise TrainingError(f"Cannot save {folder}: {error}. Free some disk space, and resume.") from None
        finally:
            files.remove(aside)
        rotate_checkpoints(args.output_dir, args.save_total_limit, state.best_model_checkpoint, use_mtime=True)

    trainer.machine.process_group.lead(write)
    return folder


def _stateful(trainer: Any) -> list[Any]:
    return [one for one in trainer.callback_handler.callbacks if isinstance(one, ExportableState)]


def restore_callbacks(trainer: Any) -> None:
    stored = {
        name: each if isinstance(each, list) else [each] for name, each in trainer.state.stateful_callbacks.items()
    }
    for callback in _stateful(trainer) if trainer.args.restore_callback_states_from_checkpoint else ():
        if states := stored.get(type(callback).__name__):
            vars(callback).update(states.pop(0).get("attributes", {}))


def finish(trainer: Any) -> None:
    args, best, process_group = trainer.args, trainer.state.best_model_checkpoint, trainer.machine.process_group
    if args.load_best_model_at_end and best:
        process_group.lead(lambda: storage.load_weights(Path(best), trainer.model))
        trainer.machine.ready_weights()
    if best and args.save_total_limit == 1 and process_group.leads:
        for folder in Path(args.output_dir).glob("checkpoint-*"):
            if folder.name.removeprefix("checkpoint-").isdigit() and folder.name != Path(best).name:
                files.remove(folder)
