"""The Run that `snugfit.load` and `snugfit.train` return."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from snugfit.config import Execution, Generation, Recipe
from snugfit.config.given import generation_of, listed_rewards, named_function
from snugfit.config.settings import parsed
from snugfit.config.typed import GenerationSettings, Reward
from snugfit.config.values import columns, whole
from snugfit.data.conversations import holds_turns
from snugfit.data.formats.sources import Source, label_file
from snugfit.data.media.embedded import is_stored_file, medium_of
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import open_table
from snugfit.data.table import Table, as_given
from snugfit.distributed.startup import launched, started
from snugfit.errors import FolderError, SettingsError
from snugfit.inference.predictor import Predictor
from snugfit.inference.running import open_predictor, predict, shared_predictor
from snugfit.inference.scoring import assess_in_slices, slices_of, with_unknown_labels
from snugfit.metrics.extra import ExtraMetric, extra_metric
from snugfit.runs import ledger, manifest
from snugfit.runs.folder import RunFolder
from snugfit.runtime import threads
from snugfit.utils.messages import showing_messages

log = logging.getLogger(__name__)
Columns = str | int | Sequence[str | int] | None


class Run:
    """A trained model, as `train` and `load` return it. It can be passed wherever a path is expected.

    `Run(path)` takes the arguments of `load`, but loads the weights only when they are first needed.

    Attributes:
        path: The run's folder. The Hugging Face model is in `path / "model"`.

    Example:
        ```python
        import snugfit

        run = snugfit.Run("runs/support")
        print(run.finished, run.metrics["eval"]["accuracy"])
        print(run.task, run.text_columns, run.labels)
        ```
    """

    def __init__(
        self,
        path: str | PathLike[str],
        device: str | None = None,
        memory: int | str | None = None,
        processes: int | None = None,
        special_tokens: bool | None = None,
    ) -> None:
        self.path = Path(path).expanduser()
        if (self.path / ledger.NAME).is_file():
            self.path /= ledger.BEST
            if not self.path.is_dir():
                raise FolderError(f"The sweep in {path} has no best run. Give the folder of one of its runs.")
        self._execution = Execution(device=device, memory=memory, processes=processes)  # type: ignore[arg-type]
        self._special_tokens = Recipe(special_tokens=special_tokens).special_tokens
        self._folder = RunFolder(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def finished(self) -> bool:
        """False for a run that was stopped and can be resumed."""
        record = self._folder.record()
        return record is None or record.status == "finished"

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """The saved model's validation and test scores, under `eval` and `test`, as `evaluate` gives them."""
        return self._folder.metrics()

    @property
    def labels(self) -> list[str]:
        """The names of the labels, in the order of the model's outputs. Empty for a generative model."""
        return list(self._predictor.schema.labels)

    @property
    def text_columns(self) -> list[str]:
        """The columns that the model was trained to read. Empty for a model that snugfit did not train."""
        return list(self._predictor.schema.text_columns)

    @property
    def task(self) -> str:
        """The task's name, such as `classification` or `chat`."""
        return self._predictor.schema.task

    @property
    def prompt(self) -> str | None:
        """The prompt template that a generative model was trained with, if any."""
        return self._predictor.schema.prompt

    def predict(
        self, inputs: Any, *, text: Columns = None, prompt: str | None = None, min_precision: float | None = None,
        min_score: float | None = None, **generation: Unpack[GenerationSettings],
    ) -> Any:  # fmt: skip
        """Predict for one input or many.

        Args:
            inputs: One text, dict or conversation; a list of those; a list of tuples for a model that reads several
                texts; lists of words for a tagger; or any table that `train` takes. A file must be a `Path`, since a
                `str` is read as a text. An image or a clip is its path, its file's bytes, a Pillow image, or
                `{"array": samples, "sampling_rate": rate}`.
            text: The text column or columns of a table. By default those used in training.
            prompt: For a generative model, a template such as `"summarize: {dialogue}"`. By default the trained one.
            min_precision: For a classifier, answer only where it reached this precision on the validation data.
                Elsewhere `label` is None.
            min_score: For a classifier, answer only where the top probability is at least this.
            **generation: Any field of `Generation`, such as `max_new_tokens` or `temperature`.

        Returns:
            A dict for one input, or a list of dicts for many. The keys depend on the task: a classifier gives `label`,
            `score` and `probabilities`.

        Example:
            ```python
            import snugfit

            run = snugfit.load("runs/support")
            print(run.predict("I was charged twice"))
            print([found["label"] for found in run.predict(["The app crashes", "Where is my order?"])])
            ```
        """
        options: dict[str, Any] = {"prompt": prompt, "min_precision": min_precision, "min_score": min_score}
        if isinstance(inputs, str) or self._is_one(inputs):
            return self.predict([inputs], text=text, **options, **generation)[0]
        if not (isinstance(inputs, PathLike | Mapping) or hasattr(inputs, "columns") or hasattr(inputs, "features")):
            inputs = list(inputs)
            if not inputs:
                return []
            if not isinstance(inputs[0], Mapping) or self._is_media(inputs[0]):
                with showing_messages(quiet=True):
                    predictor = self._for(self._predictor, **options)
                    with threads.chosen():
                        return list(predictor.predict_texts(inputs, generation_of(generation)))
        rows = self.predict_rows(inputs, text=text, quiet=True, **options, **generation)
        return [{name: value for name, value in row.items() if name != "input"} for row in rows]

    def predict_rows(
        self, data: Source, *, text: Columns = None, header: bool | None = None, quiet: bool = False,
        prompt: str | None = None, encoding: str | None = None, min_precision: float | None = None,
        min_score: float | None = None, as_query: bool = False, dimensions: int | None = None,
        **generation: Unpack[GenerationSettings],
    ) -> Iterator[dict[str, Any]]:  # fmt: skip
        """Predict for a table of any size, without holding all the results in memory.

        Args:
            data: Any table that `train` takes. Here a `str` is a file's name.
            text: The text column or columns of a table. By default those used in training.
            header: Whether a delimited file's first row names its columns. By default it is inferred.
            quiet: Hide progress and information. Warnings are still shown.
            prompt: For a generative model, a template such as `"summarize: {dialogue}"`. By default the trained one.
            encoding: The encoding of a file that is not Unicode. By default it is inferred.
            min_precision: For a classifier, answer only where it reached this precision on the validation data.
                Elsewhere `label` is None.
            min_score: For a classifier, answer only where the top probability is at least this.
            as_query: For an embedding model, embed the texts as queries and not as documents.
            dimensions: For an embedding model, keep only the first so many.
            **generation: Any field of `Generation`, such as `max_new_tokens` or `temperature`.

        Returns:
            An iterator of predictions in the order of the rows, each with its row under `input`.

        Example:
            ```python
            import snugfit

            for found in snugfit.load("runs/support").predict_rows("support-test.csv"):
                if found["label"] != found["input"]["label"]:
                    print(found["label"], found["input"]["text"])
            ```
        """
        with showing_messages(quiet), self._at_work() as shared:
            if shared is None:
                return
            predictor = self._for(shared, prompt, min_precision, min_score)
            predictor = predictor.embedding(as_query, dimensions) if as_query or dimensions is not None else predictor
            table = open_table(data, predictor.schema, header, _encoding(encoding))
            yield from self._beside_rows(predictor, table, _columns(text), generation_of(generation), as_query)

    def _beside_rows(
        self, predictor: Predictor, table: Table, text: tuple[str, ...] | None, how: Generation | None,
        as_query: bool = False,
    ) -> Iterator[dict[str, Any]]:  # fmt: skip
        is_plain = predictor.schema.spec.has_array_targets
        for prediction, (_, cells) in zip(predict(predictor, table, text, how, as_query), table.scan(), strict=True):
            given = {name: cells[name] if is_plain else as_given(cells[name]) for name in table.columns}
            yield {**prediction, "input": given}

    def embed(
        self, texts: str | Iterable[str], *, as_query: bool = False, dimensions: int | None = None
    ) -> NDArray[np.float32]:
        """Embed one text or many with an embedding model.

        Args:
            texts: A text, or any number of them.
            as_query: Embed them as queries and not as documents. It matters for a model with prompts, such as E5.
            dimensions: Keep only the first so many, as for a model that was trained with `matryoshka`.

        Returns:
            A NumPy vector for one text, or an array with a row for each.

        Example:
            ```python
            import snugfit

            model = snugfit.load("sentence-transformers/all-MiniLM-L6-v2")
            documents = model.embed(["Refunds take five days.", "We ship on Mondays."])
            print(documents @ model.embed("When do I get my money back?", as_query=True))
            ```
        """
        if isinstance(texts, str):
            return self.embed([texts], as_query=as_query, dimensions=dimensions)[0]
        predictor, listed = self._predictor.embedding(as_query, dimensions), [*texts]
        with showing_messages(quiet=True), threads.chosen():
            found = [np.array(one["embedding"], np.float32) for one in predictor.predict_texts(listed or [""], None)]
        return np.array(found)[: len(listed)]

    def rank(self, query: str, documents: Iterable[str], *, top_k: int | None = None) -> list[dict[str, Any]]:
        """Put documents in order for a query, with a reranker or an embedding model.

        Args:
            query: What is searched for.
            documents: The texts to put in order.
            top_k: Give only the best so many.

        Returns:
            A dict for each document, best first, with its `index` in `documents`, its `score` and its `text`.

        Example:
            ```python
            import snugfit

            model = snugfit.load("sentence-transformers/all-MiniLM-L6-v2")
            print(model.rank("When do I get my money back?", ["Refunds take five days.", "We ship on Mondays."]))
            ```
        """
        texts = [documents] if isinstance(documents, str) else [*documents]
        predictor, most = self._predictor.ranking(), parsed("top_k", whole(1), top_k)
        with showing_messages(quiet=True), threads.chosen():
            found = [*predictor.predict_texts([(query, text) for text in texts], None)] if texts else []
        ranked = [{"index": place, "score": found[place]["score"], "text": text} for place, text in enumerate(texts)]
        return sorted(ranked, key=lambda one: -one["score"])[:most]

    def evaluate(
        self, data: Source, *, text: Columns = None, label: Columns = None, header: bool | None = None,
        prompt: str | None = None, generate: bool = False, encoding: str | None = None,
        metric: str | Callable[..., float] | None = None, unknown_labels: Literal["error", "wrong"] = "error",
        slice_by: str | int | None = None, reward: Reward | Sequence[Reward] | None = None,
        **generation: Unpack[GenerationSettings],
    ) -> dict[str, float]:  # fmt: skip
        """Score the model on labelled data.

        Args:
            data: Any table that `train` takes.
            text: The text column or columns of a table. By default those used in training.
            label: The label column or columns. By default those used in training.
            header: Whether a delimited file's first row names its columns. By default it is inferred.
            prompt: For a generative model, a template such as `"summarize: {dialogue}"`. By default the trained one.
            generate: For a decoder-only model, also generate answers and score them. A generation setting implies it.
            encoding: The encoding of a file that is not Unicode. By default it is inferred.
            metric: One more metric: `"auc"`, `"kappa"` or a function of the expected and the predicted answers.
            unknown_labels: For a classifier, `"wrong"` scores a label that the model lacks as an error. By default
                such a label is refused.
            slice_by: A column. The rows that share each of its values are also scored by themselves.
            reward: For a `grpo` run, the rewards to score with. By default its own, unless any is a function.
            **generation: Any field of `Generation`, such as `max_new_tokens` or `temperature`.

        Returns:
            A dict of scores. `NAME_low` and `NAME_high` are a 95% confidence interval, `NAME_baseline` is the score of
            a constant answer, and `NAME/LABEL` is the score for one label. Not every metric has all of them. A
            slice's scores are under `slice/COLUMN=VALUE/NAME`.

        Example:
            ```python
            import snugfit

            scores = snugfit.load("runs/support").evaluate("support-test.csv", metric="auc")
            print(scores["accuracy"], scores["accuracy_low"], scores["accuracy_high"], scores["auc"])
            ```
        """
        with showing_messages(quiet=False), self._at_work() as shared:
            if shared is None:
                return {}
            predictor = shared.with_prompt(prompt)
            how = generation_of(generation) or (Generation() if generate else None)
            labels = label_file(data, _columns(label))
            table = open_table(data, predictor.schema, header, _encoding(encoding), scored=True, labels=labels)
            predictor = predictor.with_rewards(listed_rewards(reward)) if reward else predictor
            predictor = predictor if label else predictor.suited_to(table)
            schema = predictor.match(table, _columns(text), None if labels else _columns(label))
            schema, slices = with_unknown_labels(table, schema, unknown_labels), slices_of(table, slice_by)
            return assess_in_slices(predictor, table, schema, how, self._extra_metric(metric, schema), slices).scores

    def push(self, repo: str, *, public: bool = False) -> str:
        """Upload the model and its card to the Hugging Face Hub. No data is uploaded. It needs `hf auth login`.

        Args:
            repo: The repository, as `USER/NAME`. It is created if it does not exist.
            public: Make a new repository public. By default it is private.

        Returns:
            The repository's URL.

        Example:
            <!-- not run: it uploads to the Hub -->
            ```python
            import snugfit

            print(snugfit.Run("runs/support").push("your-name/support-classifier"))
            ```
        """
        from snugfit.runs.push import push

        return push(Path(self._model), repo, public)

    def _extra_metric(self, given: object, schema: Schema) -> ExtraMetric | None:
        """By default the run's own, unless that is a function."""
        record = self._folder.record()
        if given is None:
            return extra_metric(record.recipe.metric, None, schema) if record else None
        name, own = named_function(given, "own_metric")
        if not (extra := extra_metric(name, own, schema, record.recipe if record else None)):
            known = ", ".join([*schema.spec.extra_metrics, "FILE.py:FUNCTION"])
            raise SettingsError(
                f"{name!r} is not an extra metric for {schema.task}, whose standard metrics are always reported. "
                f"Set --metric to one of: {known}."
            )
        return extra

    @contextmanager
    def _at_work(self) -> Iterator[Predictor | None]:
        """None in a launcher's further processes, whose work is done by then."""
        processes = self._execution.processes or 1
        if processes > 1:
            vars(self).pop("_predictor", None)  # One copy of the weights is enough.
        with launched(processes) as joined, ExitStack() as stack:
            if processes == 1:
                predictor = self._predictor  # It may import torch, whose threads are then set.
                with threads.chosen():
                    yield predictor
                return
            if joined.size == 1:  # A launcher gives its processes their threads.
                stack.enter_context(threads.chosen(processes))
            process_group = stack.enter_context(started(joined, processes))
            if not process_group.leads:
                yield None
                return
            with shared_predictor(process_group, self._model, self._execution, None, self._special_tokens) as predictor:
                yield predictor

    def _for(
        self, predictor: Predictor, prompt: str | None, min_precision: float | None, min_score: float | None
    ) -> Predictor:
        predictor = predictor.with_prompt(prompt)
        predictor = predictor if min_score is None else predictor.with_threshold(min_score)
        return predictor if min_precision is None else predictor.abstaining(min_precision)

    def _is_one(self, inputs: Any) -> bool:
        """Whether this is one row, one conversation, or one image or clip."""
        if self._is_media(inputs):
            return True
        if isinstance(inputs, Mapping):
            words = inputs.get("tokens") if self._predictor.schema.spec.reads_words else None
            has_words = isinstance(words, list) and all(isinstance(word, str) for word in words)
            is_cell = (
                isinstance(one, str) or self._is_conversation(one) or self._is_media(one) for one in inputs.values()
            )
            return has_words or any(is_cell)
        return self._is_conversation(inputs)

    def _is_media(self, value: Any) -> bool:
        is_file = isinstance(value, PathLike) and medium_of(str(value))
        is_pillows = hasattr(value, "getpixel")
        is_stored = isinstance(value, bytes) or (isinstance(value, dict) and is_stored_file(value))
        return bool((is_file or is_pillows or is_stored) and self._predictor.schema.spec.medium)

    def _is_conversation(self, value: Any) -> bool:
        return isinstance(value, list) and holds_turns(value[:1]) and not self.labels

    @cached_property
    def _predictor(self) -> Predictor:
        return open_predictor(self._model, self._execution, special_tokens=self._special_tokens)

    @property
    def _model(self) -> str:
        model = self._folder.current("model")
        if not self.finished:
            if not model.is_dir():
                raise FolderError(
                    f"The run in {self.path} has no model yet. To finish it, repeat its command with --resume."
                )
            log.warning(f"The run in {self.path} is not finished, so the model saved before it started is used.")
        elif not self._folder.record():
            if not model.is_dir():
                self._folder.refuse_damaged_record()
        elif not model.is_dir():
            raise FolderError(
                f"The run in {self.path} has no model/ folder. A sweep keeps only its best trial's model, "
                "so if this is a trial, give the sweep's folder."
            )
        elif not (model / manifest.NAME).exists():
            raise FolderError(
                f"{model / manifest.NAME} is missing, so the model's task and columns are unknown. "
                "Copy the whole run folder again."
            )
        return str(model) if model.is_dir() else self.path.as_posix()


def _encoding(given: str | None) -> str | None:
    return Recipe(encoding=given).encoding


def _columns(given: Columns) -> tuple[str, ...] | None:
    return None if given is None else columns(given)
