"""A run's checkpoints and its best weights. docs/reference/run-folder.md describes the format."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine import parts, tensor_store
from snugfit.engine.state import State
from snugfit.errors import FolderError, TrainingError
from snugfit.optim.updater import Updater
from snugfit.runtime import host
from snugfit.utils import files

log = logging.getLogger(__name__)
Write = Callable[[tensor_store.Tensors, tensor_store.Parts | None], None]


def trained_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What training changes: weights that are not frozen, and buffers such as a batch norm's running means."""
    stored = module.state_dict(keep_vars=True)
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    return weights | {name: buffer for name, buffer in module.named_buffers() if name in stored}


@dataclass(frozen=True)
class Found:
    """A checkpoint whose checksums hold."""

    path: Path
    run: dict[str, Any]
    state: State


class Checkpoints:
    """The leader reads them as whole tensors, one at a time. So any process group can read any other's."""

    def __init__(self, folder: Path, process_group: ProcessGroup | None = None) -> None:
        self.folder = folder
        self.process_group = process_group or ProcessGroup()

    def newest(self) -> Found | None:
        """The newest one that is whole."""
        damage = []
        for path in reversed(self._paths()):
            try:
                document = tensor_store.verify(path)
            except tensor_store.Damaged as reason:
                damage.append(f"{path} is damaged ({reason})")
                continue
            if damage:
                log.warning(f"{'; '.join(damage)}. Going back to {path.name}.")
            return Found(path, document["run"], State.from_json(document["state"]))
        if damage:
            raise FolderError(
                f"{'; '.join(damage)}, and no earlier checkpoint is intact. If the run folder is a copy, copy it "
                "again; or start over with --overwrite."
            )
        return None

    def save(
        self,
        module: nn.Module,
        updater: Updater,
        state: State,
        run: dict[str, Any],
        keep: int,
        *,
        is_last: bool = False,
    ) -> None:
        """After the last step, the optimizer's state is of no more use."""
        tensors = chain(_weights(module), () if is_last else _named("optimizer", updater.state()))
        best = None if state.best_step is None else self._best(state.best_step)
        path = self.folder / f"step-{state.step:08}"

        def write(whole: tensor_store.Tensors, cut: tensor_store.Parts | None) -> None:
            if not path.exists():
                tensor_store.write(path, whole, {"run": run, "state": asdict(state)}, best, cut)
            self.prune(keep)

        self._write(write, tensors, updater)

    def restore(self, found: Found, module: nn.Module, updater: Updater) -> None:
        """Also drops the later checkpoints, which are damaged, so that they cannot push good ones out."""

        def tidy() -> None:
            self._remove_work_files()
            for path in self._paths():
                if path.name > found.path.name:
                    self._discard(path)
            if found.state.best_step is not None:
                files.copy(found.path / "best", self._best(found.state.best_step), link=True)

        self._load(found.path, module, updater)
        self.process_group.lead(tidy)

    def save_best(self, module: nn.Module, updater: Updater, step: int) -> None:
        """On disk, so that keeping the best costs no memory."""

        def write(whole: tensor_store.Tensors, cut: tensor_store.Parts | None) -> None:
            tensor_store.write(self._best(step), whole, {"step": step}, cut=cut)
            for path in self.folder.glob(".best-*"):
                if path != self._best(step):
                    files.remove(path)

        self._write(write, _weights(module), updater)

    def restore_best(self, module: nn.Module, updater: Updater, step: int) -> None:
        self._load(self._best(step), module, updater)

    def _write(self, write: Write, tensors: tensor_store.Tensors, updater: Updater) -> None:
        """Processes that share a disk write their own parts. Otherwise all passes through the leader."""
        staging = files.aside_of(self.folder / "parts")
        if updater.is_sharded:  # Its buffers need the room that the activations have left.
            host.trim()
        with parts.common_folder(staging, self.process_group) if updater.stores_parts else nullcontext() as common:
            cut = None
            if common:
                tensors = list(tensors)
                own = {name: tensor.detach() for name, tensor in tensors if updater.is_cut(tensor)}
                tensors = [(name, tensor) for name, tensor in tensors if name not in own]
                cut = self._write_parts(common, own) if own else None
            self._write_whole(write, ((name, updater.whole(tensor)) for name, tensor in tensors), cut, updater)

    def _write_parts(self, folder: Path, tensors: dict[str, Tensor]) -> tensor_store.Parts:
        paths = parts.write(folder, tensors, self.process_group)
        sums = self.process_group.agree(lambda: {path.name: tensor_store.checksum(path) for path in paths})
        return tensor_store.Parts(folder, {name: value for some in sums for name, value in some.items()})

    def _write_whole(
        self, write: Write, tensors: tensor_store.Tensors, cut: tensor_store.Parts | None, updater: Updater
    ) -> None:
        """A sharded tensor takes every process to put together, so all go through them even if the disk is full."""
        failure = None
        try:
            if self.process_group.leads:
                write(tensors, cut)
        except OSError as error:
            failure = error
        deque(tensors if updater.is_sharded else (), maxlen=0)
        if failure := self.process_group.tell(failure):
            raise failure

    def _load(self, folder: Path, module: nn.Module, updater: Updater) -> None:
        waiting = trained_tensors(module)
        for full_name, tensor in self.process_group.relay(tensor_store.read(folder)):
            kind, _, name = full_name.partition("/")
            if kind == "optimizer":
                updater.restore(name, tensor)
            elif name in waiting and updater.shape_of(waiting[name]) == tensor.shape:
                updater.assign(waiting.pop(name), tensor)
            else:
                raise TrainingError(
                    f"{folder} holds {name}, and the model has no parameter of that name and shape. Give the model "
                    "that the run started with."
                )
        if waiting:
            raise TrainingError(f"{folder} lacks {next(iter(waiting))}. Give the model that the run started with.")

    def try_save(self) -> None:
        """Go through a save, so that a folder which cannot take one fails before training and not hours in."""
        trial = self.folder.with_name(".snugfit-trial")
        try:
            tensor_store.write(trial, [("trial", torch.zeros(1024))], {})
            tensor_store.verify(trial)
            files.remove(trial)
        except (OSError, tensor_store.Damaged) as error:
            raise FolderError(f"Cannot save in {trial.parent}: {error}. Choose another folder with --out.") from None

    def last_step(self) -> int | None:
        return next((int(path.name.removeprefix("step-")) for path in reversed(self._paths())), None)

    def prune(self, keep: int) -> None:
        for path in self._paths()[: -keep or None]:
            self._discard(path)

    def discard_newest(self) -> None:
        self._discard(self._paths()[-1])

    def tidy(self, keep: int) -> None:
        """Leave only the newest `keep` checkpoints."""
        self.prune(keep)
        self._remove_work_files()

    def _paths(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d{8}", path.name))

    def _best(self, step: int) -> Path:
        return self.folder / f".best-{step:08}"

    def _discard(self, path: Path) -> None:
        """Renamed first, so that a kill cannot leave half a checkpoint under a real name."""
        files.remove(files.aside_of(path))
        files.remove(path.rename(files.aside_of(path)))

    def _remove_work_files(self) -> None:
        for path in [*self.folder.glob(".best-*"), *self.folder.glob(".*.partial")]:
            files.remove(path)


def _named(prefix: str, tensors: tensor_store.Tensors) -> Iterator[tuple[str, Tensor]]:
    return ((f"{prefix}/{name}", tensor) for name, tensor in tensors)


def _weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return _named("model", trained_tensors(module).items())
