"""A config file that names the training data."""

import json

import pytest

import snugfit
from tests import tiny


@pytest.fixture
def config(tmp_path, data, model):
    path = tmp_path / "run.yaml"
    path.write_text(f"data: {data}\nmodel: {model}\ndevice: cpu\nepochs: 1\nbatch-size: 12\n")
    return path


def test_each_command_reads_the_data_of_its_config(cli, config, tmp_path):
    assert json.loads(cli("check", "--config", config, "--json")[1])["rows"] == 48
    assert json.loads(cli("plan", "--config", config, "--estimate", "--json")[1])["steps"] == 3
    assert cli("train", "--config", config)[0] == 0
    assert tiny.record_of(tmp_path / "runs" / "colours")["data"]["training"]["rows"] == 48
    assert cli("sweep", "--config", config, "--trials", 1)[0] == 0
    assert tiny.record_of(tmp_path / "runs" / "colours-sweep" / "best")["data"]["training"]["rows"] == 48


def test_the_argument_wins(cli, config, tmp_path):
    other = tiny.write_csv(tmp_path / "other.csv", tiny.rows(30))
    assert json.loads(cli("check", "--config", config, other, "--json")[1])["rows"] == 30
    assert (snugfit.check(config=config).rows, snugfit.check(tiny.rows(21), config=config).rows) == (48, 21)


def test_a_list_names_several_files(tmp_path, data):
    other = tiny.write_csv(tmp_path / "other.csv", tiny.rows(30, seed=1))
    (tmp_path / "run.json").write_text(json.dumps({"data": [str(data), str(other)], "learning_rate": 1e-4}))
    assert snugfit.check(config=tmp_path / "run.json").rows == 78


@pytest.mark.parametrize("command", ["train", "plan", "check", "sweep"])
def test_no_data_at_all_is_refused(cli, command):
    code, _, err = cli(command)
    assert (code, "as 'data' in the file given to --config" in err) == (2, True)
