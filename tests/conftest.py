import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import snugfit
from snugfit.cli import main
from snugfit.errors import worded
from tests import tiny
from tests.browser import browser, tab  # noqa: F401

if "SNUGFIT_PRETEND_GPU" in os.environ:
    from tests import pretend_gpu

    pretend_gpu.install()

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
# Tiny models gain nothing from more threads.
torch.set_num_threads(1)
# By default a GPU rounds a convolution's fp32 inputs to 10 bits.
torch.backends.cudnn.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Every run collects garbage a few times. This spares it the libraries' million objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def messages_as_written():
    """So a test matches an error's flags, as in the source. tests/api/test_keywords.py has what Python's users see."""
    with worded(str):
        yield


@pytest.fixture(autouse=True, scope="session")
def own_token_cache(tmp_path_factory):
    os.environ["SNUGFIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def device():
    """The GPU benchmark command sets this to run the same checks there."""
    return os.environ.get("SNUGFIT_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def data(tmp_path):
    return tiny.write_csv(tmp_path / "colours.csv", tiny.rows())


@pytest.fixture
def train(model, device, tmp_path):
    """`snugfit.train` on a tiny model, into `tmp_path / out`."""

    def run(rows=None, out="run", **settings):
        settings = {"model": model, "device": device, "batch_size": 8, "lr": 3e-3, **settings}
        length = {} if settings.keys() & {"epochs", "max_steps"} else {"epochs": 2}
        return snugfit.train(tiny.rows() if rows is None else rows, out=tmp_path / out, **length, **settings)

    return run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, and returns its exit code, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return folder
