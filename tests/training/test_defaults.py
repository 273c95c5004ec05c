"""The default model and validation split, by the data."""

import csv
from importlib.resources import files

import pytest

import snugfit
from snugfit.config.given import UserSettings
from snugfit.runtime.device import Device
from snugfit.training.defaults import model_for
from snugfit.training.splits import read_splits
from snugfit.training.start import RunStart
from tests import tiny

ENGLISH = list(csv.DictReader((files("snugfit") / "examples/support.csv").read_text().splitlines()))
SPANISH = [
    {"text": f"{opening} {rest}", "label": label}
    for opening in ("Hola,", "Buenos días,", "Por favor,", "Una pregunta:", "Disculpen,", "Otra vez:")
    for rest, label in [
        ("me han cobrado dos veces este mes", "billing"),
        ("quiero cambiar la tarjeta con la que pago", "billing"),
        ("el paquete todavía no ha llegado a mi casa", "delivery"),
        ("¿cuándo van a enviar mi pedido?", "delivery"),
    ]
]


def splits_of(rows, **settings):
    start = RunStart.fresh(UserSettings.of(settings))
    return read_splits(rows, None, None, start), start.recipe


@pytest.mark.parametrize(
    ("rows", "settings", "name"),
    [
        (ENGLISH, {}, "all-MiniLM-L6-v2"),
        (ENGLISH, {"preset": "best"}, "roberta-base"),
        (ENGLISH[:40], {"preset": "best"}, "all-MiniLM-L6-v2"),
        (ENGLISH, {"data_version": 3}, "distilbert-base-uncased"),
        (ENGLISH, {"task": "masked-lm", "preset": "fast"}, "distilbert-base-uncased"),
        (ENGLISH + SPANISH[:3], {}, "all-MiniLM-L6-v2"),
        (ENGLISH[:60] + SPANISH, {}, "paraphrase-multilingual-MiniLM-L12-v2"),
        (SPANISH, {"preset": "fast"}, "paraphrase-multilingual-MiniLM-L12-v2"),
        (SPANISH, {"preset": "best", "epochs": 2}, "xlm-roberta-base"),
        (SPANISH, {"task": "masked-lm"}, "xlm-roberta-base"),
    ],
)
def test_the_default_model(rows, settings, name):
    splits, recipe = splits_of(rows, **settings)
    assert model_for(splits, Device("cpu"), recipe).endswith(f"/{name}")


@pytest.mark.slow
def test_an_english_model_is_warned_of_only_for_other_text():
    def warns(rows, name):
        try:
            found = snugfit.check(rows, model=f"sentence-transformers/{name}").findings
        except snugfit.ModelError as error:
            pytest.skip(f"the model is not available: {error}")
        return any("not English (detected: es)" in finding.message for finding in found)

    assert warns(SPANISH, "all-MiniLM-L6-v2")
    assert not warns(ENGLISH, "all-MiniLM-L6-v2")
    assert not warns(SPANISH, "paraphrase-multilingual-MiniLM-L12-v2")


@pytest.mark.parametrize(
    ("size", "settings", "held"),
    [
        (600, {}, 150),
        (2100, {}, 300),
        (6000, {}, 600),
        (6000, {"data_version": 3}, 1500),
        (600, {"eval_size": 0.5}, 300),
    ],
)
def test_the_share_that_is_held_out(size, settings, held):
    rows = [{"text": f"w{n} red", "label": tiny.COLOURS[n % 3]} for n in range(size)]
    assert len(splits_of(rows, **settings)[0].eval_rows) == held
