import json

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from snugfit.data.formats.readers import read_table
from snugfit.metrics import text as text_metrics
from snugfit.tasks.language.reader import references_in
from snugfit.tasks.language.results import GenerationResults

OUTPUTS = ["The cats sat on the mat. It was warm.", "A dog barks at the postman today.", "", "rain falls in the hills"]
REFERENCES = [
    ["It was warm. The cat sits on the mat.", "The cats sat on a mat."],
    ["A dog barks at the postman every day."],
    ["Nothing was written here."],
    ["rain falls in the hills", "it rains"],
]


def scores(kind, outputs, references, weights=None):
    return text_metrics.written(kind, outputs, references)(np.ones(len(outputs)) if weights is None else weights)


def test_the_squad_scorer_gives_the_official_figures(shared):
    predictions = json.loads((shared / "squad/reference/bert-ensemble-dev-v1.1-predictions.json").read_text())
    rows = [row for _, row in read_table(shared / "squad/dev-v1.1.json").scan()]
    found = scores("squad", [predictions[row["id"]] for row in rows], [references_in(row["answers"]) for row in rows])
    assert {name: round(100 * value, 4) for name, value in found.items()} == {"exact_match": 86.2062, "f1": 92.1956}


def test_a_question_with_no_answer_wants_none():
    findings = GenerationResults(
        outputs=["unanswerable", "Paris", "Unanswerable", "the big Seine!"],
        references=[(), (), ("Rome",), ("Seine", "x")],
    )
    assert findings.scores("squad") == pytest.approx({"exact_match": 1 / 4, "f1": (1 + 2 / 3) / 4})


def test_bleu_and_chrf_are_sacrebleus_also_in_a_resample():
    for rows in ([0, 1, 2, 3], [0, 0, 1, 3]):
        outputs = [OUTPUTS[row] for row in rows]
        streams = [[[*REFERENCES[row], None][place] for row in rows] for place in range(2)]
        found = scores("translations", OUTPUTS, REFERENCES, np.bincount(rows).astype(float))
        assert 100 * found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, streams).score)
        assert 100 * found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, streams).score)


def test_rouge_is_the_best_over_references_with_stemming():
    found, names = scores("summaries", OUTPUTS, REFERENCES), ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    scorer = RougeScorer(names, use_stemmer=True)
    for name in names:
        best = [
            max(scorer.score(text.replace(". ", ".\n"), output.replace(". ", ".\n"))[name].fmeasure for text in texts)
            for output, texts in zip(OUTPUTS, REFERENCES, strict=True)
        ]
        assert found[name] == pytest.approx(np.mean(best))
    assert found["rougeLsum"] > found["rougeL"]


@pytest.mark.parametrize("text", ["кошка спит на тёплой печи", "猫在温暖的炉子上睡觉"])
def test_other_scripts_are_scored(text):
    right, half = (scores("summaries", [output], [[text]]) for output in (text, text[: len(text) // 2]))
    assert [right[name] for name in ("rouge1", "rouge2", "bleu", "chrf")] == pytest.approx([1] * 4)
    assert 0.3 < half["rouge1"] < 0.9


def test_an_answer_without_spaces_is_scored_by_character():
    scores = text_metrics.answer_scores(["1991年。", "北京大学"], [["1991年"], ["北京"]], [True, True])
    assert (scores["exact_match"].tolist(), scores["f1"].tolist()) == ([1, 0], [1, pytest.approx(2 / 3)])
