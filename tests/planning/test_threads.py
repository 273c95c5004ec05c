"""The number of threads, on made-up machines."""

import platform
from types import SimpleNamespace

import pytest
import torch

from snugfit.runtime import host, threads
from tests import tiny

CPU, GROUP = "sys/devices/system/cpu", "sys/fs/cgroup"
# Four cores with two threads each, and four with one.
TOPOLOGY = {f"{CPU}/cpu{n}/topology/thread_siblings_list": f"{n & 6}-{n | 1}" if n < 8 else n for n in range(12)}
NESTED = {"proc/self/cgroup": "0::/pod/job", f"{GROUP}/pod/job/cpu.max": "max 100000"}
FIRST = {"proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/1", f"{GROUP}/cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "allowed", "best"),
    [
        ({}, range(12), 8),
        ({}, range(4), 2),
        ({"sys/devices/cpu_core/cpus": "0-7"}, range(12), 4),
        ({"sys/devices/cpu_core/cpus": "0-7"}, range(9, 12), 3),
        ({f"{CPU}/cpu{n}/cpu_capacity": (1024, 870, 400)[n // 4] for n in range(12)}, range(12), 4),
        (NESTED, range(12), 8),
        (NESTED | {f"{GROUP}/pod/cpu.max": "250000 100000"}, range(12), 2),
        (FIRST | {f"{GROUP}/cpu/cpu.cfs_quota_us": -1}, range(12), 8),
        (FIRST | {f"{GROUP}/cpu/cpu.cfs_quota_us": 50000}, range(12), 1),
    ],
)
def test_threads_follow_the_fast_cores_and_the_quota(files, allowed, best, tmp_path):
    for name, text in (TOPOLOGY | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads.Cores.of(frozenset(allowed), tmp_path).best == best


@pytest.fixture
def container(monkeypatch):
    """torch chooses 8 threads there, and the quota is 2."""
    setting = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: setting[-1])
    monkeypatch.setattr(torch, "set_num_threads", setting.append)
    monkeypatch.setattr(threads, "_cores", lambda: threads.Cores(2, frozenset({8})))
    monkeypatch.setattr(threads, "_allowed", lambda: frozenset(range(16)))
    monkeypatch.setattr(host, "kill_counts", lambda: {"this boot": 0})
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def used(recorded=None, boot="another boot", processes=1):
    machine = f"{platform.system()} {platform.machine()}; CPU, {recorded} threads"
    machine += f"; {processes} processes" * (processes > 1)
    with threads.chosen(processes, recorded and SimpleNamespace(machine=machine, oom_kills={boot: 0})):
        return torch.get_num_threads()


@pytest.mark.usefixtures("container")
def test_the_users_number_wins_and_then_that_of_a_run_on_this_machine(monkeypatch):
    assert (used(), used(8), used(3), used(3, "this boot"), used(4, processes=2)) == (2, 8, 2, 3, 8)
    torch.set_num_threads(16)
    assert used() == used(2) == 16
    torch.set_num_threads(8)
    monkeypatch.setenv("MKL_NUM_THREADS", "8")
    assert used() == used(2) == 8


@pytest.mark.usefixtures("container")
def test_a_run_records_its_threads_and_restores_the_callers(train):
    run = train(tiny.rows(), max_steps=1)
    assert "CPU, 2 threads" in tiny.record_of(run.path)["machine"]
    assert torch.get_num_threads() == 8
