"""Models and `checkpoint-N` folders in the peer's shape. Nothing that is read can run code."""

import pickle
import threading
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file, save_model
from transformers import TrainerState

from snugfit.compat import randomness
from snugfit.errors import FolderError
from snugfit.models.hub import quietly
from snugfit.runs.record import FORMAT, check_format
from snugfit.utils import files

STATE, OWN_STATE = "trainer_state.json", "snugfit_state.json"
# torch's list of safe classes is the whole process's, and the cores of a TPU chip are threads.
_READING = threading.Lock()


def save_weights(folder: Path, model: Any, processor: Any, args: Any, weights: Any = None) -> None:
    """`weights` take the place of the model's own."""
    folder.mkdir(parents=True, exist_ok=True)
    with quietly():
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(str(folder), **({} if weights is None else {"state_dict": weights}))
        elif weights is not None:
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
        else:
            save_model(model, str(folder / "model.safetensors"), {"format": "pt"})
        if hasattr(processor, "save_pretrained"):
            processor.save_pretrained(str(folder))
    tokens = {name: value for name, value in vars(args).items() if name.endswith("_token")}
    vars(args).update(dict.fromkeys(tokens))
    try:
        torch.save(args, folder / "training_args.bin")
    except (pickle.PicklingError, AttributeError):  # Its class was made inside a function.
        torch.save(args.to_dict(), folder / "training_args.bin")
    finally:
        vars(args).update(tokens)


def load_weights(folder: Path, model: Any) -> None:
    if (folder / "adapter_config.json").is_file() and hasattr(model, "peft_config"):
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(model, load_peft_weights(str(folder), "cpu"), model.active_adapters[0])
        return
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    stored = {name: tensor for path in paths for name, tensor in read(path).items()}
    if paths and not _covers(stored, model) and hasattr(model, "from_pretrained"):
        # transformers saves some weights under their older names.
        with quietly():
            stored = type(model).from_pretrained(folder, config=model.config).state_dict()
    if not _covers(stored, model):
        raise FolderError(f"{folder} does not hold this model's weights. Give a checkpoint-N folder of the same model.")
    model.load_state_dict(stored, strict=False)


def _covers(stored: dict[str, Any], model: Any) -> bool:
    """Weights that are tied are stored once."""
    weights = list(model.named_parameters(remove_duplicate=False))
    found = {weight for name, weight in weights if name in stored and stored[name].shape == weight.shape}
    return all(weight in found for _, weight in weights)


def read(path: Path) -> Any:
    # NumPy's random state is an array of uint32.
    arrays: list[Any] = [np.zeros(0).__reduce__()[0], np.ndarray, np.dtype, type(np.dtype(np.uint32))]
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with _READING, torch.serialization.safe_globals(arrays):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        raise FolderError(
            f"Cannot read {path}: it is damaged, or holds more than tensors and numbers ({type(error).__name__}). "
            "Resume from an earlier checkpoint."
        ) from None


def save_optimizer(folder: Path, optimizer: dict[str, Any], scheduler: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(optimizer, folder / "optimizer.pt")
    torch.save(scheduler.state_dict(), folder / "scheduler.pt")


def save_randomness(folder: Path, earlier: dict[str, Any]) -> None:
    states = randomness.states() | earlier
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(states, folder / "rng_state.pth")


def save_own_state(folder: Path, own: dict[str, Any]) -> None:
    files.write_json(folder / OWN_STATE, {"format_version": FORMAT, **own})


def load_state(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The peer's state, and snugfit's own if it wrote the folder."""
    try:
        stored = files.read_json(folder / STATE)
        own = files.read_json(folder / OWN_STATE) if (folder / OWN_STATE).is_file() else {}
    except (OSError, ValueError) as error:
        raise FolderError(f"Cannot resume from {folder}: {error}. Give a complete checkpoint-N folder.") from None
    if own:
        check_format(own, folder)
    known = {field.name for field in fields(TrainerState)}
    return TrainerState(**{name: value for name, value in stored.items() if name in known}), own


def load_optimizer(folder: Path, optimizer: Any, scheduler: Any) -> bool:
    """Return whether the folder has one."""
    if not ((folder / "optimizer.pt").is_file() and (folder / "scheduler.pt").is_file()):
        return False
    stored = read(folder / "optimizer.pt")
    try:
        for group, own in zip(stored["param_groups"], optimizer.param_groups, strict=True):
            group.update({name: own[name] for name in ("fused", "foreach") if name in own})
        optimizer.load_state_dict(stored)
    except (ValueError, KeyError) as error:
        raise FolderError(
            f"{folder} was saved with another optimizer ({error}). Use the same optim and the same trainable "
            "parameters."
        ) from None
    scheduler.load_state_dict(read(folder / "scheduler.pt"))
    return True


def read_randomness(folder: Path) -> Any:
    paths = sorted(folder.glob("rng_state*.pth"))
    return read(paths[0]) if paths else {}
