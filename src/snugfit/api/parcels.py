"""The leader's corpus, sent to the other processes. They read no data, so all have the very same rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from snugfit.api.corpus import Corpus
from snugfit.data.cache import cached
from snugfit.data.store import Arrays, Writer, blocks
from snugfit.data.survey import Survey
from snugfit.runtime.team import Team

_SPLITS = ("training", "evaluation", "test")


def bare(corpus: Corpus) -> Corpus:
    """Without its arrays, which `send` and `receive` carry a block at a time."""
    surveys: dict[str, Any] = {split: replace(survey, arrays={}) for split, survey in _surveys(corpus)}
    return replace(corpus, data=replace(corpus.data, test_table=None, **surveys))


def send(team: Team, corpus: Corpus) -> None:
    for _, survey in _surveys(corpus) if team.size > 1 else ():
        for _ in team.relay({name: block} for name, array in survey.arrays.items() for block in blocks(array)):
            pass


def receive(team: Team, corpus: Corpus) -> Corpus:
    def write(writer: Writer) -> dict[str, Any]:
        for arrays in team.relay(list[Arrays]()):
            writer.append(arrays)
        return {}

    surveys: dict[str, Any] = {
        split: replace(survey, arrays=cached(None, write)[0].arrays) for split, survey in _surveys(corpus)
    }
    return replace(corpus, data=replace(corpus.data, **surveys))


def _surveys(corpus: Corpus) -> Iterator[tuple[str, Survey]]:
    return ((split, survey) for split in _SPLITS if (survey := getattr(corpus.data, split)))
