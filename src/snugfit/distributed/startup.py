"""Making a process group: from a launcher's processes, or by starting more of this one's kind."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from snugfit.distributed import spawned
from snugfit.distributed.process_group import Lost, ProcessGroup, is_lost, talking
from snugfit.distributed.threads import Meeting, ThreadGroup
from snugfit.errors import SettingsError, SnugfitError
from snugfit.utils import launchers
from snugfit.utils.deferred import distributed, is_loaded, torch
from snugfit.utils.messages import handled_by

# The others wait while the leader reads or saves. A process that dies closes its connections, and needs no timeout.
_PATIENCE = timedelta(days=1)
_SECONDS_TO_EXIT, _SECONDS_TO_NOTICE = 2, 20
_FIRST_TO_COME = threading.Lock()
log = logging.getLogger(__name__)


@contextmanager
def launched(processes: int | None) -> Iterator[ProcessGroup]:
    """The process group that a launcher started, if any; `processes` of 1 stays out of it.

    All but the leader have done their part by the time that they enter.
    """
    place = _place()
    if place is None or processes == 1:
        yield ProcessGroup()
        return
    if processes not in (None, place.size):
        raise SettingsError(f"The launcher started {place.size} processes, not {processes}. Leave out --processes.")
    if spawned.threads() > 1:
        raise SettingsError(
            "On this hardware torch_xla's spawn runs several cores as threads of one process, and this needs a process "
            "for each. Use snugfit.compat.Trainer, or train on one core without spawn."
        )
    with _serving(_join(place)) as process_group:
        yield process_group


def joined() -> ProcessGroup:
    """A launcher's processes, where each runs the whole script. The process group lasts as long as they do."""
    if spawned.threads() == 1 or not (core := spawned.core()):
        return _processes()
    with _FIRST_TO_COME:
        return ThreadGroup(core.rank, core.size, core.local_rank, spawned.local_cores(), meeting=_meeting())


@cache
def _processes() -> ProcessGroup:
    return _join(place) if (place := _place()) else ProcessGroup()


@cache
def _meeting() -> Meeting:
    return Meeting(spawned.threads(), _join(chip) if (chip := spawned.chip()) else ProcessGroup(), spawned.counter())


def _place() -> launchers.Place | None:
    place = launchers.place() or spawned.core()
    has_group = is_loaded("torch") and distributed.is_available() and distributed.is_initialized()
    if has_group and distributed.get_world_size() > 1:
        place = launchers.Place(distributed.get_rank(), distributed.get_world_size(), 0)
    return place


def _join(place: launchers.Place) -> ProcessGroup:
    if not distributed.is_initialized():
        _meet(place)
    return _team()


def _meet(place: launchers.Place) -> None:
    """The group stays for the next call. torchrun's store outlives a restart, so each attempt has its own keys."""
    meeting = distributed.rendezvous(place.address or "env://", place.rank, place.size, timeout=timedelta(minutes=30))
    waiting = (
        f"This is process {place.rank} of a launcher's {place.size}, and waits up to 30 minutes for the others. "
        "If they do not run this command, stop it, and give --processes 1."
    )
    notice = threading.Timer(_SECONDS_TO_NOTICE, log.warning, [waiting])
    with talking(), ExitStack() as stack:
        notice.start()
        stack.callback(notice.cancel)
        store = distributed.PrefixStore(f"snugfit{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", next(meeting)[0])
        _begin(store, place.rank, place.size)


def _begin(store: Any, rank: int, size: int) -> None:
    kind = torch.accelerator.current_accelerator(check_available=True)
    own = distributed.Backend.default_device_backend_map.get(kind.type, "gloo") if kind else "gloo"
    backend = f"cpu:gloo,{kind.type}:{own}" if kind and own != "gloo" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)


def _team() -> ProcessGroup:
    with talking():
        group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    process_group = ProcessGroup(distributed.get_rank(), distributed.get_world_size(), group=group)
    hosts = process_group.gather(socket.gethostname())
    process_group.local_rank, process_group.local_size = (
        hosts[: process_group.rank].count(hosts[process_group.rank]),
        hosts.count(hosts[process_group.rank]),
    )
    return process_group


@contextmanager
def _serving(process_group: ProcessGroup) -> Iterator[ProcessGroup]:
    try:
        with talking():
            if not process_group.leads:
                with handled_by(logging.NullHandler(), "snugfit"):
                    process_group.obey(process_group)
            yield process_group
            if process_group.leads:
                process_group.dismiss()
    except BaseException as error:
        if process_group.leads and not (process_group.busy or is_lost(error)):
            with suppress(Lost):
                process_group.dismiss(error)
        raise
    finally:
        distributed.destroy_process_group(process_group.group)


@contextmanager
def started(process_group: ProcessGroup, processes: int | None) -> Iterator[ProcessGroup]:
    """`process_group` if it has several; or else this process as the leader of so many.

    torch's own ways to start processes would run the user's script again, or take over a notebook's signals.
    """
    if process_group.size > 1 or (processes or 1) == 1:
        yield process_group
        return
    assert processes
    if distributed.is_initialized():
        raise SettingsError(
            "This process already has a torch.distributed process group. Call destroy_process_group() first, or "
            "leave out --processes."
        )
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting")
        threads = stack.enter_context(_own_share(processes))
        workers = [_start(meeting, rank, processes, threads) for rank in range(1, processes)]
        stack.callback(_end, workers)
        try:
            store = distributed.FileStore(str(meeting), -1)
            while store.add("ready", 0) < len(workers):
                if any(worker.poll() is not None for worker in workers):
                    raise Lost("A process could not start.")
                time.sleep(0.05)
            store.add("go", 1)
            _begin(store, 0, processes)
            stack.callback(distributed.destroy_process_group)
            with _serving(_team()) as own:
                yield own
        except Lost as error:
            raise Lost(f"{_cause(workers)}{error}") from None


@contextmanager
def _own_share(processes: int) -> Iterator[int]:
    """Of the threads. Their connections stay on the loopback interface, since they carry pickles."""
    threads, before = torch.get_num_threads(), os.environ.get("GLOO_SOCKET_IFNAME")
    torch.set_num_threads(max(1, threads // processes))
    os.environ["GLOO_SOCKET_IFNAME"] = before or _loopback()
    try:
        yield torch.get_num_threads()
    finally:
        torch.set_num_threads(threads)
        if before is None:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _loopback() -> str:
    """Its name differs between systems, and it need not be their first interface."""
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, own in interfaces if any(found.address in ("127.0.0.1", "::1") for found in own))


def _start(meeting: Path, rank: int, size: int, threads: int) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that Ctrl-C reaches the leader alone."""
    paths = os.pathsep.join(path or os.getcwd() for path in sys.path)  # noqa: PTH109
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "PYTHONPATH": paths}
    command = [sys.executable, "-P", "-m", "snugfit.training.worker", *map(str, (meeting, rank, size, os.getpid()))]
    quiet = subprocess.DEVNULL
    group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # Windows has no sessions, and ignores that option.
    return subprocess.Popen(
        command, env=environment, stdin=quiet, stdout=quiet, start_new_session=True, creationflags=group
    )


def work(meeting: str, rank: int, size: int, leader: int) -> None:
    """The life of a process that `started` made. The leader reports what goes wrong."""
    store = distributed.FileStore(meeting, -1)
    store.add("ready", 1)
    while not store.add("go", 0):
        if not psutil.pid_exists(leader):
            return
        time.sleep(0.05)
    _begin(store, rank, size)
    with suppress(SnugfitError), _serving(_team()):
        pass


def _cause(workers: list[subprocess.Popen[bytes]]) -> str:
    _wait(workers)
    for rank, code in enumerate((worker.returncode for worker in workers), 1):
        if code and code < 0:
            name = signal.Signals(-code).name
            hint = ", as the kernel does when memory runs out" * (name == "SIGKILL")
            return f"Process {rank} was killed by {name}{hint}. "
        if code:
            return f"Process {rank} failed, with the error above. "
    return ""


def _wait(workers: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while time.monotonic() < deadline and all(worker.poll() is None for worker in workers):
        time.sleep(0.02)


def _end(workers: list[subprocess.Popen[bytes]]) -> None:
    """They hold nothing that needs saving."""
    for worker in workers:
        worker.kill()
        worker.wait()
