import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from benchmarks import data, gpu, markdown
from benchmarks.command import provenance, records, render
from benchmarks.command.catalogue import BENCHMARKS, Benchmark
from benchmarks.command.cli import main
from benchmarks.data import download, sources

ROOT = Path(__file__).parents[1]
PAGE = """Before.

<!-- benchmark fake table -->
Stale.
<!-- end -->

<!-- benchmark machines -->
<!-- end -->
"""


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """A benchmark of two parts, with its own page and results."""
    module = ModuleType("fake_benchmark")
    module.PARTS = {"small": lambda folder: {"speed": 1.5}, "large": lambda folder: {"speed": 20.0}}

    def table(figures):
        return markdown.table(["Part", "Speed"], [[part, str(own["speed"])] for part, own in figures.items()])

    module.BLOCKS = {"table": table}
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(BENCHMARKS, "fake", Benchmark(module.__name__, "Nothing"))
    monkeypatch.setattr(records, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(render, "DOCS", tmp_path)
    (tmp_path / "page.md").write_text(PAGE)
    return module


@pytest.fixture
def makers(tmp_path, monkeypatch):
    """A local folder in place of TweetEval's repository, and no data on the machine."""
    folder = tmp_path / "makers"
    folder.mkdir()
    (folder / "mapping.txt").write_bytes(b"0\tanger\n1\tjoy")
    for split in ("train", "val", "test"):
        (folder / f"{split}_text.txt").write_bytes(b'so, "good" \nbad \n')
        (folder / f"{split}_labels.txt").write_bytes(b"1\n0\n")
    monkeypatch.setattr(sources, "TWEETEVAL", folder.as_uri())
    monkeypatch.setattr(data, "SHARED", tmp_path / "shared")
    monkeypatch.setattr(data, "DOWNLOADS", tmp_path / "downloads")
    return folder


def test_the_docs_are_what_render_gives():
    texts = render.rendered(render.DOCS, records.RESULTS)
    assert {path.name for path in texts} >= {"performance.md", "scaling.md", "defaults.md", "wait.svg"}
    for path, text in texts.items():
        assert path.read_text(encoding="utf-8") == text, "Run: python -m benchmarks render"


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_stored_record_is_of_a_part_and_each_block_is_in_the_docs(name):
    benchmark, stored = BENCHMARKS[name], records.read(records.RESULTS, name)
    assert set(benchmark.data) <= set(sources.SOURCES)
    assert set(stored) <= set(benchmark.load().PARTS)
    for record in stored.values():
        assert record["transcribed"] or record["date"]
    docs = "".join(page.read_text(encoding="utf-8") for page in render.DOCS.rglob("*.md"))
    for block in benchmark.load().BLOCKS:
        assert docs.count(f"<!-- benchmark {name} {block} -->") == 1


def test_the_gpu_checks_name_test_files_that_exist():
    assert [name for name in gpu.CHECKS if not (ROOT / "tests" / name).is_file()] == []


def test_list_has_a_line_for_each_benchmark():
    listed = subprocess.check_output([sys.executable, "-m", "benchmarks", "list"], cwd=ROOT, text=True).splitlines()
    assert [line.split()[0] for line in listed] == list(BENCHMARKS)
    assert all("Needs" in line for line in listed)


def test_a_result_goes_through_run_and_render(fake, tmp_path):
    assert main(["run", "fake"]) == 0
    record = json.loads((tmp_path / "results" / "fake.json").read_text())["small"]
    assert (record["figures"], record["transcribed"]) == ({"speed": 1.5}, None)
    assert record["machine"]["cores"] >= 1 and record["machine"]["memory_gib"] > 0
    assert torch.__version__.startswith(record["versions"]["torch"])
    assert main(["render"]) == 0
    page = (tmp_path / "page.md").read_text()
    table = "| Part | Speed |\n|---|---|\n| small | 1.5 |\n| large | 20.0 |"
    assert page.startswith(f"Before.\n\n<!-- benchmark fake table -->\n\n{table}\n\n<!-- end -->\n")
    assert f"| `fake` | {record['machine']['cpu']}, " in page
    assert render.write(render.DOCS, records.RESULTS) == []


def test_render_finds_a_page_in_a_subfolder_and_writes_its_files_beside_it(fake, tmp_path):
    fake.FILES = {"chart.svg": lambda figures: "<svg/>"}
    folder = tmp_path / "explanation"
    folder.mkdir()
    (tmp_path / "page.md").rename(folder / "page.md")
    main(["run", "fake"])
    assert render.write(render.DOCS, records.RESULTS) == [folder / "page.md", folder / "chart.svg"]
    assert "| small | 1.5 |" in (folder / "page.md").read_text()


def test_a_run_replaces_only_its_own_parts_transcribed_record(fake, tmp_path):
    earlier = provenance.current() | {"transcribed": {"page": "page.md"}, "figures": {"speed": 7}}
    earlier["machine"]["cpu"] = "An older CPU"
    records.RESULTS.mkdir()
    (records.RESULTS / "fake.json").write_text(json.dumps({"small": earlier, "large": earlier}))
    main(["run", "fake", "large"])
    stored = records.read(records.RESULTS, "fake")
    assert stored["small"] == earlier and stored["large"]["transcribed"] is None
    main(["render"])
    page = (tmp_path / "page.md").read_text()
    assert "| small | 7 |\n| large | 20.0 |" in page and "| `fake small` | An older CPU, " in page


def test_finished_parts_are_kept_when_a_later_one_fails(fake):
    fake.PARTS["large"] = lambda folder: sys.exit("Out of memory.")
    with pytest.raises(SystemExit, match="Out of memory"):
        main(["run", "fake"])
    assert list(records.read(records.RESULTS, "fake")) == ["small"]


def test_a_cpu_benchmark_sees_no_gpu_and_a_failed_check_sets_the_exit_code(fake, tmp_path):
    fake.PARTS["small"] = lambda folder: {"passed": False, "visible": os.environ["CUDA_VISIBLE_DEVICES"]}
    assert main(["run", "fake", "small", "--results", str(tmp_path / "other")]) == 1
    assert records.read(tmp_path / "other", "fake")["small"]["figures"]["visible"] == ""


@pytest.mark.parametrize("arguments", [["run", "typo"], ["run", "fake", "typo"], ["data", "typo"]])
def test_an_unknown_name_is_refused(fake, arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert "typo" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (PAGE, "python -m benchmarks run fake"),
        (PAGE.replace("fake table", "fake typo"), "no benchmark has that block"),
        (PAGE.replace("<!-- end -->", "", 1), "has no <!-- end -->"),
    ],
)
def test_render_leaves_a_page_that_it_cannot_fill(fake, tmp_path, page, message):
    (tmp_path / "page.md").write_text(page)
    with pytest.raises(SystemExit, match=message):
        main(["render"])
    assert (tmp_path / "page.md").read_text() == page


def test_data_builds_a_set_credits_its_makers_and_warns_of_other_content(makers, capsys):
    with pytest.raises(SystemExit, match="python -m benchmarks data tweeteval-emotion"):
        data.path("tweeteval-emotion/test.csv")
    assert main(["data", "tweeteval-emotion"]) == 0
    built = data.path("tweeteval-emotion/test.csv")
    assert built.read_bytes() == b'text,label\n"so, ""good"" ",joy\nbad ,anger\n'
    assert "Barbieri" in (built.parent / "CREDIT.txt").read_text(encoding="utf-8")
    assert "test.csv differs" in capsys.readouterr().err


def test_a_failed_download_leaves_no_file(makers, capsys):
    (makers / "test_labels.txt").unlink()
    assert main(["data", "tweeteval-emotion"]) == 1
    assert "Cannot get tweeteval-emotion" in capsys.readouterr().err
    assert data.find("tweeteval-emotion/train.csv") is None


def test_shared_data_is_used_where_present(makers):
    folder = data.SHARED / "tweeteval-emotion"
    folder.mkdir(parents=True)
    for name in download.CHECKSUMS["tweeteval-emotion"]:
        (folder / name).touch()
    assert main(["data", "tweeteval-emotion"]) == 0
    assert data.path("tweeteval-emotion/train.csv").parent == folder
    assert not data.DOWNLOADS.exists()


def test_the_checksums_are_those_of_the_shared_data(shared):
    assert download.CHECKSUMS.keys() == sources.SOURCES.keys()
    for name, files in download.CHECKSUMS.items():
        for file, checksum in files.items():
            assert hashlib.sha256((shared / name / file).read_bytes()).hexdigest() == checksum
