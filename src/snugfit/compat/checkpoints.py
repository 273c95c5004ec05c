"""Which `checkpoint-N` folders a script's run has, and which of them is the best."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from snugfit.compat import storage
from snugfit.compat.overrides import overridden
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


def save(trainer: Any, parent: Path) -> None:
    """It is written aside, so a folder of that name is always whole. But a script that takes part in saving may use
    the folder's name, or have put files there. Then the state, without which nothing resumes, is written last."""
    args, state = trainer.args, trainer.state
    folder = parent / f"checkpoint-{state.global_step}"
    if state.best_global_step == state.global_step:
        state.best_model_checkpoint = str(folder)
    state.stateful_callbacks = TrainerState(
        stateful_callbacks=[*_stateful(trainer), trainer.control]
    ).stateful_callbacks

    def fill(target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        files.remove(target / storage.STATE)
        trainer.save_model(str(target), _internal_call=True)
        if not args.save_only_model:
            trainer._save_optimizer_and_scheduler(str(target))
            trainer._save_scaler(str(target))
            trainer._save_rng_state(str(target))
        state.save_to_json(str(target / storage.STATE))

    def write() -> None:
        aside = files.aside_of(folder)
        try:
            if overridden(trainer, "_save", "_save_checkpoint", "_save_optimizer_and_scheduler"):
                fill(folder)
            else:
                files.remove(aside)
                fill(aside)
                files.remove(folder)
                files.publish(aside, folder)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise TrainingError(f"Cannot save {folder}: {error}. Free some disk space, and resume.") from None
        finally:
            files.remove(aside)
        rotate_checkpoints(str(parent), args.save_total_limit, state.best_model_checkpoint, use_mtime=True)

    with trainer.machine.gathered():
        trainer.machine.process_group.lead(write)


def _stateful(trainer: Any) -> list[Any]:
    return [one for one in trainer.callback_handler.callbacks if isinstance(one, ExportableState)]


def restore_callbacks(trainer: Any) -> None:
    stored = {
        name: each if isinstance(each, list) else [each] for name, each in trainer.state.stateful_callbacks.items()
    }
    for callback in _stateful(trainer) if trainer.args.restore_callback_states_from_checkpoint else ():
        if states := stored.get(type(callback).__name__):
            vars(callback).update(states.pop(0).get("attributes", {}))


def finish(trainer: Any, parent: Path) -> None:
    args, best, process_group = trainer.args, trainer.state.best_model_checkpoint, trainer.machine.process_group
    if args.load_best_model_at_end and best:
        trainer._load_best_model()
    if best and args.save_total_limit == 1 and process_group.leads:
        for folder in parent.glob("checkpoint-*"):
            if folder.name.removeprefix("checkpoint-").isdigit() and folder.name != Path(best).name:
                files.remove(folder)
