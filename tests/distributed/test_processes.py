import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import snugfit
from snugfit.batching import Cost, share
from snugfit.config.model_parallel import model_parallel
from snugfit.distributed import startup
from snugfit.utils import launchers
from tests import tiny
from tests.distributed import scenarios

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    scenarios.make_models(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


def torchrun(folder, *cases, processes=2, port=None, flags=()):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}", f"--nproc-per-node={processes}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *meeting,
        *flags,
        "-m",
        "tests.distributed.scenarios",
        folder,
        *cases,
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, stdout=-1, stderr=subprocess.STDOUT)


def finished(launch, seconds=300):
    try:
        said = launch.communicate(timeout=seconds)[0]
    finally:
        launch.terminate()
    assert launch.returncode == 0, said
    return said


def three_processes(folder, names):
    return [torchrun(folder, *names, processes=3)]


def two_nodes(folder, names):
    port = free_port()
    return [torchrun(folder, *names, processes=1, port=port, flags=["--nnodes=2", f"--node-rank={n}"]) for n in (0, 1)]


def failures(launch, processes, folder, names):
    """The output of each scenario that fails. They share a launch, and a failure starts another for those after it."""
    launches = launch(folder, names)
    try:
        said = "".join(one.communicate(timeout=600)[0] for one in launches)
    finally:
        for one in launches:
            one.terminate()
    left = [name for name in names if said.count(f"passed {name}.") < processes]
    return {left[0]: said} | (failures(launch, processes, folder, left[1:]) if left[1:] else {}) if left else {}


ON_THREE = ["data_parallel", "stream", "out_of_memory", "exact_evaluation", "mistakes", "coupled_rows", "stopped"]
ON_THREE += ["overlapped", "out_of_memory_while_summing", "fsdp_shares_evaluation"]
ON_TWO_NODES = [
    "data_parallel",
    "other_tasks",
    "search",
    "alignment",
    "media",
    "fsdp",
    "tensor",
    "planned_sharding",
    "own_disks",
    "trainer_script",
]
ON_TWO_NODES += ["coupled_rows", "fsdp_in_half_precision", "sagemaker_job"]
ON_TWO_NODES += ["fsdp_scripts", "scripts_too_large_for_a_device"]
ON_TWO_NODES += ["sharded_subclasses", "sharded_sft", "sagemaker_scripts"]


@pytest.fixture(scope="module")
def on_three(tmp_path_factory):
    scenarios.make_models(folder := tmp_path_factory.mktemp("three"))
    return folder, failures(three_processes, 3, folder, ON_THREE)


@pytest.fixture(scope="module")
def on_two_nodes(tmp_path_factory):
    scenarios.make_models(folder := tmp_path_factory.mktemp("nodes"))
    return failures(two_nodes, 2, folder, ON_TWO_NODES)


@pytest.mark.slow
@pytest.mark.xdist_group("three processes")
@pytest.mark.parametrize("scenario", ON_THREE)
def test_three_processes(on_three, scenario):
    assert scenario not in on_three[1], on_three[1][scenario]


@pytest.mark.slow
@pytest.mark.xdist_group("three processes")
@pytest.mark.parametrize("processes", [2, 1])
def test_a_run_of_three_processes_resumes_on_fewer(on_three, monkeypatch, processes):
    monkeypatch.chdir(on_three[0])
    given = scenarios.job("bert") | {"optimizer": "adamw", "lr": 1e-3, "epochs": 2, "keep_best": True, "eval_every": 2}
    del given["overwrite"]
    run = scenarios.resumed(shutil.copytree("stopped", f"on-{processes}"), given, processes=processes)
    assert tiny.record_of(run.path)["level"] == "equivalent"
    assert not [child for child in psutil.Process().children() if "snugfit.training.worker" in child.cmdline()]


@pytest.mark.slow
@pytest.mark.xdist_group("two nodes")
@pytest.mark.parametrize("scenario", ON_TWO_NODES)
def test_two_nodes(on_two_nodes, scenario):
    assert scenario not in on_two_nodes, on_two_nodes[scenario]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="scripts/test-zero installs DeepSpeed for it")
def test_each_stage_of_zero(folder):
    assert "passed zero" in finished(torchrun(folder, "zero"), 900)


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_lost_a_process(folder):
    finished(torchrun(folder, "killed", flags=["--max-restarts=1"]))
    assert json.loads((folder / "steps.json").read_text()) in (4, 5)
    assert tiny.losses_of(folder / "killed") == pytest.approx(tiny.losses_of(folder / "alone"), rel=1e-5)


def test_a_killed_worker_ends_the_run_with_the_cause_and_a_checkpoint(train):
    killed = []

    def kill(step):
        if step.step == 3:
            next(child for child in psutil.Process().children() if "snugfit.training.worker" in child.cmdline()).kill()
            killed.append(time.monotonic())

    with pytest.raises(snugfit.TrainingError, match=r"Process 1 was killed by SIGKILL.*--resume"):
        train(processes=2, device="cpu", callbacks=[kill])
    assert time.monotonic() - killed[0] < 60
    steps = []
    train(resume=True, processes=1, device="cpu", callbacks=[steps.append])
    assert steps[0].step == 4


def test_rows_are_shared_by_cost():
    lengths = np.array([[100], [10], [10], [30], [25], [25]])
    assert [own.tolist() for own in share(lengths, Cost(), 2)] == [[0], [1, 2, 3, 4, 5]]
    assert sorted(map(len, share(lengths[:2], Cost(), 3))) == [0, 1, 1]


def test_each_launchers_variables_are_read():
    slurm = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "12345"}
    slurm["SLURM_STEP_NODELIST"] = "gpu[03-05,09],other1"
    assert launchers.place(slurm) == launchers.Place(5, 8, 1, "tcp://gpu03:22345")
    assert launchers.place(slurm | {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}) == launchers.Place(2, 4, 2)
    assert launchers.place({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None
    hosts = {"SM_HOSTS": '["algo-2", "algo-1"]', "SM_CURRENT_HOST": "algo-2"}
    assert launchers.place(hosts) == launchers.Place(1, 2, 0, "tcp://algo-1:29500")
    mpirun = {"OMPI_COMM_WORLD_RANK": "11", "OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}
    assert launchers.place(hosts | mpirun) == launchers.Place(11, 16, 3, "tcp://algo-1:29500")


@pytest.mark.parametrize(
    ("given", "ways"),
    [
        ('{"partitions": 2, "microbatches": 4, "placement_strategy": "spread"}', ("fsdp",)),
        ("ddp=True,tensor_parallel_degree=8,partitions=1", ("tensor", "fsdp")),
        ({"tensor_parallel_degree": 2, "hybrid_shard_degree": 4}, ("fsdp",)),
        ('{"hybrid_shard_degree": 0}', ("fsdp",)),
        ('{"partitions": 1, "tensor_parallel_degree": 1}', None),
    ],
)
def test_sagemakers_parameters_become_ways_to_shard(given, ways):
    assert ((mapped := model_parallel(8, given)) and mapped.ways) == ways


def test_a_model_parallel_job_of_one_process_trains_with_a_note(train, monkeypatch, capsys):
    monkeypatch.setenv("SM_HP_MP_PARAMETERS", '{"partitions": 2}')
    train(max_steps=1, quiet=False)
    assert "In place of partitions=2, the model stays whole" in capsys.readouterr().err


def test_sagemakers_folders_serve_as_data_and_output(model, data, tmp_path, monkeypatch):
    monkeypatch.setenv("SM_MODEL_DIR", str(tmp_path / "out"))
    (channel := tmp_path / "channel").mkdir()
    shutil.move(data, channel)
    run = snugfit.train(f"{channel}/*", model=model, max_steps=1)
    assert (run.path, run.labels) == (tmp_path / "out", sorted(tiny.COLOURS))


def test_the_plan_knows_the_ways_to_shard(folder):
    given = {"model": "llama", "device": "cuda", "memory": "1GiB", "estimate": True, "precision": "fp32"}
    rows = scenarios.job("llama")["data"]
    whole = snugfit.plan(rows, **given)
    one, two, three, fsdp = (
        snugfit.plan(rows, processes=8, shard=w, **given) for w in ("zero1", "zero2", "zero3", "fsdp")
    )
    assert one.optimizer_bytes < whole.optimizer_bytes / 3
    assert (one.gradients_bytes, two.weights_bytes) == (whole.gradients_bytes, whole.weights_bytes)
    assert 8 * two.gradients_bytes == pytest.approx(whole.gradients_bytes, rel=0.01)
    assert three.weights_bytes < fsdp.weights_bytes < whole.weights_bytes / 2
    assert fsdp.parameters == whole.parameters


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--shard fsdp", "several processes"),
        ("--shard context --processes 2", "no context parallelism"),
        ("--shard fsdp --processes 2 --optimizer adafactor", "adamw or sgd"),
        ("--shard tensor --processes 2", "no plan"),
        ("--device npu", "no npu device"),
    ],
)
def test_ways_that_cannot_work_are_refused(cli, data, model, flags, said):
    code, _, err = cli("plan", data, "--model", model, *flags.split())
    assert (code, said in err) == (2, True), err


def test_processes_talk_over_the_loopback_wherever_it_is_listed(monkeypatch):
    addresses = {"Ethernet": "192.0.2.7", "Loopback Pseudo-Interface 1": "127.0.0.1"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with startup._own_share(1):
        assert os.environ["GLOO_SOCKET_IFNAME"] == "Loopback Pseudo-Interface 1"


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(("arguments", "size"), [([], None), (["-l"], None), (["-c", "read line; echo; read line"], 4)])
def test_a_command_typed_in_sruns_shell_runs_alone(arguments, size):
    with subprocess.Popen(["bash", *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as task:
        task.stdin.write(b"echo\n")
        task.stdout.readline()  # A process that is still starting has no command line.
        found = launchers.place({"SLURM_STEP_NUM_TASKS": "4", "SLURM_TASK_PID": str(task.pid)})
    assert (found and found.size) == size


def test_a_process_that_waits_for_the_others_says_so(monkeypatch, caplog):
    def nobody_comes(*_, **__):
        while "waits up to" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        raise KeyboardInterrupt
        yield

    deadline = time.monotonic() + 30
    monkeypatch.setattr(startup, "_SECONDS_TO_NOTICE", 0)
    monkeypatch.setattr(startup.distributed, "rendezvous", nobody_comes)
    with pytest.raises(KeyboardInterrupt):
        startup._meet(launchers.Place(0, 4, 0))
    assert "process 0 of a launcher's 4" in caplog.text
    assert "--processes 1" in caplog.text
