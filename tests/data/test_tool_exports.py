"""Files as labelling tools, `datasets` and published corpora write them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import snugfit
from snugfit import DataError
from snugfit.data.checks.findings import Notes
from snugfit.data.formats.readers import read_table
from snugfit.data.schema import Schema
from snugfit.data.table import as_structure
from tests.data.tables import PAIRS, TOWNS, each, sentence, span, write_rows

SIX_EACH = dict.fromkeys(sorted(TOWNS), 6)


def counts(found):
    return {finding.kind: finding.count for finding in found.findings if finding.level != "note"}


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def test_doccano_counts_utf16_units(tmp_path):
    def row(n, *pair):
        start, end = (offset + 2 * (n % 3) for offset in span(*pair))
        return {"id": n, "text": "\U0001f392" * (n % 3) + sentence(*pair), "label": [[start, end, "T"]], "Comments": []}

    path = write_rows(tmp_path / "all.jsonl", each(row))
    table, schema = read_table(path), Schema("tagging", ("text",), ("label",), ("O", "B-T", "I-T"), kind="spans")
    read = schema.spec.reader(table, schema, Notes(table))
    found = [text[start:end] for (text,), ([(start, end, _)], _) in map(read, table.scan())]
    assert found == [town for _, town in PAIRS]
    assert counts(snugfit.check(path)) == {}


def test_doccano_classes_leave_out_what_nobody_read(tmp_path):
    rows = each(lambda n, a, b: {"id": n, "text": sentence(a, b), "label": [b] * (n < 20), "Comments": []})
    found = snugfit.check(write_rows(tmp_path / "all.jsonl", rows))
    assert (found.task, found.labels) == ("classification", dict.fromkeys(sorted(TOWNS), 5))
    assert counts(found) == {"not-accepted": 4}


def test_doccano_joins_labels_with_a_hash(tmp_path):
    lines = each(lambda n, a, b: f"{n},{sentence(a, b)},{'#'.join([b, 'late'][: 1 + n // 12])},\n")
    (tmp_path / "all.csv").write_text("id,text,label,Comments\n" + "".join(lines))
    found = snugfit.check(tmp_path / "all.csv")
    assert (found.task, found.labels) == ("multi-label", SIX_EACH | {"late": 12})


def test_a_hash_in_other_labels_joins_nothing():
    rows = each(lambda n, *pair: {"text": sentence(*pair), "label": ["C#", "F#", "C"][n % 3]})
    assert snugfit.check(rows).labels == {"C": 8, "C#": 8, "F#": 8}


def test_in_prodigys_binary_task_a_rejection_is_the_other_class(tmp_path):
    answers = ["accept"] * 14 + ["reject"] * 8 + ["ignore"] * 2
    rows = each(
        lambda n, *pair: (
            {"text": sentence(*pair), "label": "LATE", "_input_hash": n, "_task_hash": n}
            | {"_view_id": "classification", "answer": answers[n]}
        )
    )
    found = snugfit.check(write_rows(tmp_path / "late.jsonl", rows))
    assert (found.labels["LATE"], sorted(found.labels.values()), counts(found)) == (14, [8, 14], {"not-accepted": 2})


def label_studio(path, results):
    tasks = each(
        lambda n, *pair: {"id": n, "data": {"text": sentence(*pair)}, "annotations": [{"result": results(*pair)}]}
    )
    return snugfit.check(write_json(path, tasks))


def test_label_studios_taxonomy_is_classification(tmp_path):
    found = label_studio(
        tmp_path / "all.json",
        lambda _, town: [{"from_name": "place", "type": "taxonomy", "value": {"taxonomy": [["World", town]]}}],
    )
    assert (found.task, list(found.labels.values())) == ("classification", [6] * 4)


def test_a_choice_on_a_region_is_no_span(tmp_path):
    def results(*pair):
        region = dict(zip(("start", "end"), span(*pair), strict=True)) | {"text": pair[1]}
        return [
            {"id": "r", "from_name": "label", "type": "labels", "value": region | {"labels": ["TOWN"]}},
            {"id": "r", "from_name": "sure", "type": "choices", "value": region | {"choices": ["yes"]}},
        ]

    found = label_studio(tmp_path / "all.json", results)
    assert (found.task, found.labels, counts(found)) == ("tagging", {"TOWN": 24}, {})


def test_a_squad_question_without_answers_is_unanswerable(tmp_path):
    def paragraph(n, a, b):
        answers = [{"text": b, "answer_start": span(a, b)[0]}] * (n % 3 > 0)
        return {"context": sentence(a, b), "qas": [{"id": n, "question": f"Where is {a} {n}?", "answers": answers}]}

    found = snugfit.check(write_json(tmp_path / "all.json", {"data": [{"paragraphs": each(paragraph)}]}))
    assert found.labels == {"answerable": 16, "unanswerable": 8}


def write_parquet(path, rows, features=None):
    table = pa.Table.from_pylist(rows)
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path)
    return path


def test_minus_one_marks_an_unlabelled_row_only_in_a_class_label(tmp_path):
    rows = each(lambda n, *pair: {"text": sentence(*pair), "label": n % 3 - 1})
    features = {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}
    found = snugfit.check(write_parquet(tmp_path / "hub.parquet", rows, features))
    assert (list(found.labels.values()), counts(found)) == ([8, 8], {"unlabelled": 8})
    assert snugfit.check(write_parquet(tmp_path / "own.parquet", rows)).labels == {"-1": 8, "0": 8, "1": 8}


def test_tool_calls_in_parquet_gain_no_null_arguments(tmp_path):
    def row(n, a, b):
        call = {"function": {"name": "find", "arguments": {"thing": a} if n % 2 else {"town": b}}}
        return {
            "messages": [{"role": "user", "content": a}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        }

    table = read_table(write_parquet(tmp_path / "calls.parquet", each(row)))
    assert [{"messages": as_structure(cells["messages"])} for _, cells in table.scan()] == each(row)


@pytest.mark.parametrize("line", ["{text} .@{label}", "{text} ||| {label}", "{label} {text}", "{label}: {text}"])
def test_one_of_a_few_labels_opens_or_closes_each_line(line, tmp_path):
    lines = each(lambda n, a, b: line.format(text=f"{a} {n}{' , boxed ,' * (n % 3)} left day {n}", label=b) + "\n")
    (tmp_path / "lines.txt").write_text("".join(lines))
    found = snugfit.check(tmp_path / "lines.txt")
    assert (found.task, found.labels) == ("classification", SIX_EACH)


def test_cells_that_spill_into_unnamed_columns_are_counted(tmp_path):
    lines = each(lambda n, a, b: f"{b},{sentence(a, b)},{' and the pegs' * (n in (3, 9))},\n")
    (tmp_path / "all.csv").write_text("v1,v2,,\n" + "".join(lines))
    found = snugfit.check(tmp_path / "all.csv")
    assert (found.label_columns, found.labels, counts(found)) == (["v1"], SIX_EACH, {"spilled-cells": 2})


@pytest.mark.parametrize("header", ["", "text,label\n"])
def test_rows_of_export_details_are_skipped(header, tmp_path):
    details = "Report,Parcels\nExported,2025-03-01\nRows,24\n\n"
    (tmp_path / "all.csv").write_text(details + header + "".join(each(lambda n, a, b: f"{sentence(a, b)},{b}\n")))
    assert snugfit.check(tmp_path / "all.csv").labels == SIX_EACH


def test_a_markdown_fence_is_named(tmp_path):
    (tmp_path / "all.csv").write_text("```csv\n" + "".join(each(lambda n, a, b: f"{sentence(a, b)},{b}\n")) + "```\n")
    with pytest.raises(DataError, match="Markdown"):
        snugfit.check(tmp_path / "all.csv")


def test_an_empty_text_column_is_named(tmp_path):
    (tmp_path / "all.csv").write_text("".join(each(lambda n, a, b: f"{n},,{b}\n")))
    with pytest.raises(DataError, match="Every cell is empty in column '2'"):
        snugfit.check(tmp_path / "all.csv")
