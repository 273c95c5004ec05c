"""From a loader's batches to the peer's predictions and metrics."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from snugfit.compat.batches import Batch, modern
from snugfit.compat.evaluation import Evaluator, Outputs, concatenated, each_leaf, windows
from snugfit.compat.paths import inner_of
from snugfit.errors import DataError

log = logging.getLogger(__name__)


def score(
    trainer: Any, loader: Iterable[Any], loss_only: bool, ignore_keys: Any, prefix: str, shows: bool = True
) -> EvalLoopOutput:
    args, results, metrics = trainer.args, list[Outputs](), dict[str, Any]()
    by_batch = args.batch_eval_metrics and trainer.compute_metrics and not loss_only
    for found, is_last in _with_last(_found(trainer, loader, loss_only, ignore_keys)):
        if by_batch:
            metrics = trainer.compute_metrics(_prediction(args, *found[:4]), compute_result=is_last)
        results.append(found._replace(predictions=None, labels=None) if by_batch else found)
        if shows:
            trainer.tell("on_prediction_step")
    if not results:
        raise DataError("The dataset gave no rows to evaluate. Give at least one.")
    predictions, labels, inputs = (_gathered([found[at] for found in results], args) for at in (1, 2, 3))
    losses = np.array([found.loss for found in results if found.loss is not None for _ in range(found.rows)])
    if trainer.compute_metrics and predictions is not None and labels is not None:
        metrics = trainer.compute_metrics(_prediction(args, losses, predictions, labels, inputs))
    metrics = ({"loss": float(losses.mean())} if len(losses) else {}) | denumpify_detensorize(metrics or {})
    named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value for name, value in metrics.items()}
    return EvalLoopOutput(predictions, labels, named, sum(found.rows for found in results))


def try_metrics(trainer: Any, loader: Any) -> dict[str, Any]:
    """Before training. A metric may need more than one batch, so only a failure on all of them counts."""
    try:
        return dict(score(trainer, list(islice(loader, 1)), False, None, "eval", shows=False).metrics)
    except Exception as error:
        log.warning(f"compute_metrics fails on the first batch ({type(error).__name__}: {error}). Trying all rows ...")
    try:
        return dict(score(trainer, loader, False, None, "eval", shows=False).metrics)
    except Exception as error:
        error.add_note(
            "This error comes from a trial evaluation that snugfit runs before training, so no training time was lost."
        )
        raise


def _found(trainer: Any, loader: Iterable[Any], loss_only: bool, ignore_keys: Any) -> Iterator[Outputs]:
    machine, inner, evaluator = trainer.machine, inner_of(trainer.model), None
    batches: Iterator[Batch] = (modern(batch, inner, machine.note) for batch in loader)
    for window in machine.process_group.relay(windows(batches)):
        if evaluator is None:
            objective = trainer.objective_for(window[0], training=False)
            step = partial(
                trainer.prediction_step, trainer.model, prediction_loss_only=loss_only, ignore_keys=ignore_keys
            )
            name = (
                getattr(inner, "main_input_name", "input_ids") if "inputs" in trainer.args.include_for_metrics else None
            )
            path = objective.path if trainer.predicts_as_usual(loss_only) else None
            reduce = trainer.preprocess_logits_for_metrics
            evaluator = Evaluator(machine.for_evaluation(objective), path, step, reduce, loss_only, name)
        yield from evaluator.run(window)


def _with_last(items: Iterator[Outputs]) -> Iterator[tuple[Outputs, bool]]:
    before = next(items, None)
    for item in chain(items, [None]) if before else ():
        assert before
        yield before, item is None
        before = item


def _gathered(parts: list[Any], args: Any) -> Any:
    parts = [part for part in parts if part is not None]
    if not parts:
        return None
    if args.eval_do_concat_batches:
        return each_leaf(concatenated, *parts)
    return [each_leaf(concatenated, part) for part in parts]


def _prediction(args: Any, losses: Any, predictions: Any, labels: Any, inputs: Any) -> Any:
    more = {"losses": losses} if "loss" in args.include_for_metrics else {}
    return EvalPrediction(predictions, labels, **more, **({} if inputs is None else {"inputs": inputs}))
