"""A predictor behind a queue."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from snugfit.config import Generation
from snugfit.generation.search import Request
from snugfit.inference.predictor import Predictor
from snugfit.serving.batcher import Batcher, Take, Work
from snugfit.tasks.language.chat_replies import ReplyFormat
from snugfit.tasks.language.generator import Partial
from snugfit.tasks.language.predictor import LanguagePredictor

Use = tuple[Any, ...]
"""A method of `Predictor` that gives one for another use, and its arguments."""
_SECONDS_FOR_A_PASS = 5


@dataclass
class Listener:
    """Follows one answer as it is generated. It ends the answer at a stop string, or once the client has `gone`."""

    stops: Sequence[str] = ()
    send: Callable[[str], object] | None = None
    gone: bool = False
    last: Partial = field(default_factory=lambda: Partial("", 0, 0))
    sent: int = 0
    logprobs: list[dict[str, Any]] = field(default_factory=list)

    def hear(self, progress: Partial) -> bool:
        """Return whether to stop. What may be the start of a stop string or of a character is held back."""
        self.last, text = progress, self.before_stop(progress.text)
        self.logprobs[max(0, progress.written - 1) :] = progress.logprobs
        held = max((n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
        self.flush(text[: len(text) - held].rstrip("\ufffd"))
        return self.gone or len(text) < len(progress.text)

    def flush(self, text: str) -> None:
        if self.send and len(text) > self.sent:
            self.send(text[self.sent :])
            self.sent = len(text)

    def before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=len(text))]


class Service:
    def __init__(self, predictor: Predictor, name: str) -> None:
        self.predictor = predictor
        self.schema = predictor.schema
        self.name = name
        self.mask_token: str | None = None if self.schema.spec.medium else predictor.source.tokenizer.mask_token
        self._is_closing = False
        self.batcher = Batcher(self._run, self._run_joining)
        self._reply_formats: dict[bool, ReplyFormat] = {}

    def start(
        self, inputs: Sequence[Any], options: dict[str, Any] | None = None, listeners: Sequence[Listener] = (),
        top_k: int | None = None, use: Use = (),
    ) -> "asyncio.Future[list[Any]]":  # fmt: skip
        """`options` are fields of `Generation`; with them, there is a listener for each input.

        Cancelling the result takes the work out of the queue, or ends its generation.
        """
        given = {name: value for name, value in (options or {}).items() if value is not None}
        how = Generation(**given) if options is not None else None
        # A sample depends on its place in the batch, so one with a seed runs alone, unless it joins a batch.
        alone = object() if how and how.temperature and "seed" in given else None
        self._used(use)  # What the model cannot do is refused at once.
        work = Work(inputs, (how, alone, top_k, use, *_shape(inputs[0])), (how, alone, listeners, top_k, use))
        work.joins = bool(how and isinstance(self.predictor, LanguagePredictor) and self.predictor.is_continuous(how))
        self.batcher.submit(work)

        def leave(_: object) -> None:
            for listener in listeners:
                listener.gone = True

        result = asyncio.wrap_future(work.result)
        result.add_done_callback(leave)
        return result

    def reply_format(self, has_tools: bool) -> ReplyFormat:
        assert isinstance(self.predictor, LanguagePredictor)
        if has_tools not in self._reply_formats:
            self._reply_formats[has_tools] = self.predictor.reply_format(has_tools)
        return self._reply_formats[has_tools]

    def close(self) -> None:
        self._is_closing = True
        self.batcher.close(_SECONDS_FOR_A_PASS)

    def _used(self, use: Use) -> Predictor:
        return getattr(self.predictor, use[0])(*use[1:]) if use else self.predictor

    def _run(self, batch: list[Work]) -> list[Any]:
        inputs, (how, alone, _, top_k, use) = [one for work in batch for one in work.inputs], batch[0].extra
        predictor = self._used(use).serving(top_k)
        if how is None:
            return _marking_truncated(predictor, inputs, list(predictor.predict_texts(inputs, None)))
        listeners = [listener for work in batch for listener in work.extra[2]]
        how = how if alone else replace(how, seed=secrets.randbits(48))
        found = predictor.predict_texts(inputs, how, lambda row, heard: listeners[row].hear(heard) or self._is_closing)
        ended = [_ended(prediction, listener) for prediction, listener in zip(found, listeners, strict=True)]
        return _marking_truncated(predictor, inputs, ended)

    def _run_joining(self, take: Take) -> None:
        """Each request is answered as soon as its own rows are finished."""
        assert isinstance(self.predictor, LanguagePredictor)
        finishers: dict[Request, Callable[[], None]] = {}

        def more() -> list[Request]:
            found = {request: finish for work in take() for request, finish in self._prepare(work)}
            finishers.update(found)
            return list(found)

        self.predictor.serve(more, lambda request: finishers.pop(request)())

    def _prepare(self, work: Work) -> list[tuple[Request, Callable[[], None]]]:
        """Its rows, each with what to call once it is finished. A mistake fails this work alone."""
        how, has_seed, listeners, _, use = work.extra
        predictor: Any = self._used(use).serving()
        how = how if has_seed else replace(how, seed=secrets.randbits(48))
        try:
            requests, predict = predictor.prepare(
                work.inputs, how, lambda row, heard: listeners[row].hear(heard) or self._is_closing
            )
        except Exception as error:
            work.result.set_exception(error)
            return []
        ended: dict[int, dict[str, Any]] = {}

        def finish(request: Request) -> None:
            ended[request.number] = _ended(predict(request), listeners[request.number])
            if len(ended) == len(requests):
                work.result.set_result([ended[number] for number in range(len(ended))])

        return [(request, partial(finish, request)) for request in requests]


def _marking_truncated(predictor: Predictor, inputs: Sequence[Any], predictions: list[dict[str, Any]]) -> list[Any]:
    """A batch holds several requests, and each is told only of its own inputs."""
    if predictor.count_truncated(inputs):
        for given, prediction in zip(inputs, predictions, strict=True):
            prediction["truncated"] = bool(predictor.count_truncated([given]))
    return predictions


def _shape(given: Any) -> tuple[type, int]:
    """A predictor takes texts, tuples of one length, or conversations; but not a mixture."""
    return type(given), len(given) if isinstance(given, tuple) else 0


def _ended(prediction: dict[str, Any], listener: Listener) -> dict[str, Any]:
    text = listener.before_stop(prediction["text"])
    listener.flush(text)
    return prediction | {"text": text} | ({"finish_reason": "stop"} if text != prediction["text"] else {})
