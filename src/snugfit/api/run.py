"""`snugfit.load`, and the Run that it and `train` return."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit.config import Execution
from snugfit.config.values import columns
from snugfit.data.examples import chunks, texts_of
from snugfit.data.readers import Source
from snugfit.display import showing_messages
from snugfit.errors import FolderError
from snugfit.inference.inputs import match_schema, match_texts, open_table, plain_texts
from snugfit.inference.predictor import Predictor, in_parts
from snugfit.runs.folder import RunFolder

log = logging.getLogger(__name__)
Columns = str | int | Sequence[str | int] | None


class Run:
    """A trained model: a run folder, a Hugging Face model folder or a hub name. Its weights load on first use."""

    def __init__(self, path: str | PathLike[str], device: str | None = None, memory: int | str | None = None) -> None:
        self.path = Path(path).expanduser()
        self._execution = Execution(device=device, memory=memory)  # type: ignore[arg-type]
        self._folder = RunFolder(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def finished(self) -> bool:
        """False for a run that was stopped, and waits to be resumed."""
        record = self._folder.record()
        return record is None or record.status == "finished"

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """The saved model's scores, under `eval` and `test`."""
        return self._folder.metrics()

    @property
    def labels(self) -> list[str]:
        return list(self._predictor.schema.labels)

    @property
    def text_columns(self) -> list[str]:
        """The columns that the model was trained to read. Empty for a model that snugfit did not train."""
        return list(self._predictor.schema.text_columns)

    def predict(self, inputs: Any, *, text: Columns = None) -> Any:
        """A prediction for one text or dict, or a list of them for many.

        Many are a list of texts, a list of tuples for a model that reads several texts, or any table that `train`
        takes. A file must be a `Path`, since a `str` is a text.
        """
        if isinstance(inputs, str) or (isinstance(inputs, Mapping) and not _is_columns(inputs)):
            return self.predict([inputs], text=text)[0]
        if not (isinstance(inputs, PathLike | Mapping) or hasattr(inputs, "columns") or hasattr(inputs, "features")):
            inputs = list(inputs)
            if not inputs:
                return []
            if not isinstance(inputs[0], Mapping):
                texts = plain_texts(inputs, self._predictor.schema)
                with showing_messages(quiet=True):
                    return list(chain.from_iterable(self._predictor.predict(in_parts(texts))))
        rows = self.predict_rows(inputs, text=text, quiet=True)
        return [{name: value for name, value in row.items() if name != "input"} for row in rows]

    def predict_rows(
        self, data: Source, *, text: Columns = None, header: bool | None = None, quiet: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Predictions for a table of any size, one at a time, each with its row under `input`."""
        with showing_messages(quiet):
            schema = self._predictor.schema
            table = open_table(data, schema, header)
            names = match_texts(table, schema, _columns(text))
            predictions = chain.from_iterable(self._predictor.predict(texts_of(rows, names) for rows in chunks(table)))
            for prediction, (_, cells) in zip(predictions, table.scan(), strict=True):
                yield {**prediction, "input": cells}

    def evaluate(
        self, data: Source, *, text: Columns = None, label: Columns = None, header: bool | None = None
    ) -> dict[str, float]:
        """Scores on a labelled table, with their intervals and baselines."""
        with showing_messages(quiet=False):
            schema = self._predictor.schema
            table = open_table(data, schema, header)
            return self._predictor.evaluate(table, match_schema(table, schema, _columns(text), _columns(label)))

    @cached_property
    def _predictor(self) -> Predictor:
        model = self._folder.current("model")
        if not self.finished:
            if not model.is_dir():
                raise FolderError(
                    f"The run in {self.path} has no model yet. Finish it: repeat its command with --resume."
                )
            log.warning(f"The run in {self.path} is not finished; this is the model from before it.")
        return Predictor.load(str(model) if model.is_dir() else self.path.as_posix(), self._execution)


def load(run: str | PathLike[str], *, device: str | None = None, memory: int | str | None = None) -> Run:
    """Open a run folder, a Hugging Face model folder or a hub name. `memory` is a ceiling, such as "2GiB"."""
    opened = Run(run, device, memory)
    with showing_messages(quiet=False):
        opened._predictor  # noqa: B018  A wrong name should fail here, not at the first prediction.
    return opened


def _is_columns(inputs: Mapping[str, Any]) -> bool:
    return not any(isinstance(value, str) for value in inputs.values())


def _columns(given: Columns) -> tuple[str, ...] | None:
    return None if given is None else columns(given)
