"""Data that is not held in memory: the mapped store, its cache, and endless iterables."""

import itertools
import mmap
import random
import signal

import numpy as np
import pytest
import torch

import snugfit
from snugfit.data import store, table
from snugfit.data.checks import limits
from snugfit.data.formats import readers, sources
from snugfit.data.store import cache
from tests import tiny, tiny_language


@pytest.fixture
def everything_is_large(monkeypatch, tmp_path):
    """Call it to map every array from disk, a few rows at a time."""

    def switch():
        monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(store, "HELD_BYTES", 0)
        monkeypatch.setattr(sources, "LARGE_BYTES", 0)
        monkeypatch.setattr(table, "CHUNK", 7)
        monkeypatch.setattr("snugfit.data.scan.CHUNK", 5)

    return switch


@pytest.mark.parametrize("task", ["classification", "tagging", "extractive-qa", "seq2seq", "causal-lm"])
def test_a_mapped_store_trains_like_memory_and_a_second_run_reads_nothing(
    task, train, tmp_path, everything_is_large, capsys, monkeypatch
):
    rows = {"tagging": tiny.tagged, "extractive-qa": tiny.questions, "seq2seq": tiny_language.pairs}.get(
        task, tiny.rows
    )()
    path, settings = (
        tiny.write_lines(tmp_path / "a.jsonl", rows),
        {"task": task, "max_length": 8 + 4 * (task != "causal-lm")},
    )
    if family := {"seq2seq": "t5", "causal-lm": "llama"}.get(task):
        settings["model"] = tiny_language.save_model(tmp_path / family, family)
    expected = train(path, "held", **settings)
    everything_is_large()
    mapped = train(path, "mapped", **settings)
    assert "from the cache" not in capsys.readouterr().err.rpartition("Data:")[2]
    assert isinstance(store.Stored.open(next(cache.folder().glob("*/ids")).parent).arrays["ids"].base, mmap.mmap)
    monkeypatch.setattr(readers, "_read_file", pytest.fail)
    again = train(path, "again", **settings)
    assert capsys.readouterr().err.count("from the cache") == 2
    train(path, "again", resume=True, **settings)
    for run in (mapped, again):
        assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(expected.path), rel=1e-4)
        assert tiny.log_of(run.path)[-1]["eval"] == pytest.approx(tiny.log_of(expected.path)[-1]["eval"], rel=1e-4)


def test_a_folder_is_renamed_before_its_files_are_mapped(monkeypatch):
    """Windows refuses the other order."""
    mapped, read = [], store._read
    monkeypatch.setattr(store, "_read", lambda path, *rest: mapped.append(path) or read(path, *rest))
    values = np.arange(3 * 2**20)
    stored = cache.cached("renamed", lambda writer: writer.append({"values": values}) or {})[0]
    assert np.array_equal(stored.arrays["values"], values)
    assert [path.is_file() for path in mapped] == [True]


def test_scattered_rows_of_a_large_store_come_back_in_order():
    values = np.arange(3 * 2**20).reshape(-1, 3)
    mapped = cache.cached(None, lambda writer: writer.append({"values": values}) or {})[0].arrays["values"]
    places = np.random.default_rng(0).integers(len(values), size=100)
    assert isinstance(mapped.base, mmap.mmap)
    assert np.array_equal(store.gather(mapped, places), values[places])


def test_a_changed_file_is_read_again_and_warnings_come_from_the_cache_too(tmp_path, everything_is_large):
    everything_is_large()
    (path := tmp_path / "a.csv").write_bytes("text,label\nun café très bon,a\nun thé,b\n".encode("cp1252"))
    first = snugfit.check(path)
    assert snugfit.check(path) == first
    assert "Windows-1252" in first.findings[0].message
    assert snugfit.check(path, text="label", label="text").text_columns == ["label"]
    path.write_bytes(path.read_bytes().replace(b",b", b",c"))
    assert list(snugfit.check(path).labels) == ["a", "c"]


def test_a_label_that_the_sample_misses_is_still_found(monkeypatch):
    monkeypatch.setattr("snugfit.data.schema.sample._SAMPLE_BYTES", 20_000)
    rows = tiny.rows(5000)
    rows[3001]["label"] = "pink"
    assert snugfit.check(rows).labels["pink"] == 1
    rows[3001]["label"] = "red|blue"
    assert snugfit.check(rows).task == "multi-label"


def test_a_full_disk_is_the_users_to_mend(data, everything_is_large, monkeypatch):
    def full(self):
        raise OSError(28, "No space left on device")

    everything_is_large()
    monkeypatch.setattr(store.StoreWriter, "_flush", full)
    with pytest.raises(snugfit.DataError, match=r"No space left.*SNUGFIT_CACHE"):
        snugfit.check(data)


def endless():
    """In runs of one label, which only a shuffle mixes."""
    generator = random.Random(0)
    for number in itertools.count():
        colour = tiny.COLOURS[number // 20 % 3]
        yield {"text": tiny.sentence(generator, colour), "label": colour}


def stop_at(number):
    return [lambda step: step.step == number and signal.raise_signal(signal.SIGTERM)]


def test_an_endless_iterable_trains_shuffled_and_resumes_to_the_same_bits(train):
    settings, steps = {"max_steps": 10, "shuffle_buffer": 50, "device": "cpu"}, []
    whole = train(endless(), "whole", callbacks=[steps.append], **settings)
    seen = [row for step in steps for row in step.row_ids]
    assert len(set(seen)) == len(seen) == 80
    assert len({row // 20 for row in steps[0].row_ids}) > 2
    with pytest.raises(snugfit.Stopped):
        train(endless(), "stopped", callbacks=stop_at(4), **settings)
    with pytest.raises(snugfit.FolderError, match="training data has changed"):
        train(itertools.islice(endless(), 1, None), "stopped", resume=True, **settings)
    assert tiny.weights_of(train(endless(), "stopped", resume=True, **settings).path) == tiny.weights_of(whole.path)


def test_an_endless_iterable_with_no_max_steps_is_refused(train, monkeypatch):
    monkeypatch.setattr(limits, "UNSIZED_ROWS", 500)
    with pytest.raises(snugfit.DataError, match="give max_steps"):
        train(endless())


def test_fit_draws_an_endless_iterable_as_it_goes_and_resumes_to_the_same_bits(tmp_path):
    def fit(out, **options):
        torch.manual_seed(0)
        module, numbers, seen = torch.nn.Linear(1, 1), itertools.count(), []

        def loss(module, batch):
            seen.append(batch.flatten().tolist())
            return (module(batch / 100) - batch / 50).square().flatten()

        rows = (torch.tensor([float(number)]) for number in numbers)
        settings = {"max_steps": 12, "batch_size": 4, "shuffle_buffer": 16, "device": "cpu", "out": tmp_path / out}
        return snugfit.fit(module, rows, loss=loss, **settings, **options).module.weight, seen[-12:], next(numbers)

    weight, batches, drawn = fit("whole")
    seen = [number for batch in batches for number in batch]
    assert len(set(seen)) == 48 < drawn <= 48 + 16
    assert seen != sorted(seen)
    with pytest.raises(snugfit.Stopped):
        fit("stopped", callbacks=stop_at(5))
    assert torch.equal(fit("stopped", resume=True)[0], weight)
