"""A collated batch as rows with no padding, wherever that changes no loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from snugfit.batching import Rows
from snugfit.compat.batches import Batch
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.errors import DataError
from snugfit.metrics import Array
from snugfit.models.source import Head

IGNORED = -100
_CLASSES = {
    Head.LABELS: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    Head.TAGS: modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    Head.ANSWERS: modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    Head.SEQ2SEQ: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    Head.CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    Head.MASKED: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_FURTHER = {
    Head.ANSWERS: {"start_positions", "end_positions"},
    Head.SEQ2SEQ: {"labels", "decoder_input_ids", "decoder_attention_mask"},
}


def is_causal(model: Any) -> bool:
    return any(kind.__name__ in _CLASSES[Head.CAUSAL].values() for kind in type(model).__mro__)


def head_of(model: Any) -> Head | None:
    """None unless it is one of transformers' own classes, with no code of the script's around its layers."""
    kind = type(model)
    for part in model.modules():
        is_hooked = part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
        if is_hooked and next(part.children(), None) is not None:
            return None
    if not kind.__module__.startswith("transformers.models."):
        return None
    return next((head for head, names in _CLASSES.items() if kind.__name__ in names.values()), None)


@dataclass(frozen=True)
class Unpadded:
    """`labels` has one for each row, where the head has no target at a token. `counts` has each row's targets.

    An answer's start and end are chosen among the padding too, so there rows keep it, and `real` has their lengths.
    """

    sequences: Sequences
    labels: Array
    counts: Array
    real: Rows

    @classmethod
    def joined(cls, parts: Sequence["Unpadded"]) -> "Unpadded":
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in ("labels", "counts", "real"))
        return cls(Sequences.joined([part.sequences for part in parts]), *arrays)

    def take(self, rows: Rows) -> "Unpadded":
        return Unpadded(self.sequences.take(rows), self.labels[rows], self.counts[rows], self.real[rows])


def unpadded(batch: Batch, model: Any, head: Head) -> Unpadded | None:
    """None if it has other inputs, padding before a token, or a target in its padding."""
    given = {name: value for name, value in batch.items() if value is not None}
    is_known = given.keys() <= _INPUTS | _FURTHER.get(head, {"labels"}) and "input_ids" in given
    if not (is_known and all(isinstance(value, Tensor) for value in given.values())):
        return None
    arrays = {name: _array(value) for name, value in given.items()}
    ids = arrays["input_ids"]
    mask = arrays.get("attention_mask", np.ones_like(ids))
    if ids.ndim != 2 or mask.shape != ids.shape:
        return None
    real = (mask != 0).sum(1)
    if not (real.all() and np.array_equal(mask != 0, _first(real, ids))):
        return None
    if head in (Head.LABELS, Head.ANSWERS):
        return _by_row(arrays, real, model, head)
    sequences = _by_token(arrays, real, model, head)
    return Unpadded(sequences, np.zeros(len(ids)), sequences.counts, real) if sequences else None


def _array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.is_floating_point() else tensor.long()).cpu().numpy()


def _first(lengths: Rows, grid: Array) -> Array:
    return np.arange(grid.shape[1]) < lengths[:, None]


def _tokens(ids: Array, lengths: Rows, types: Array | None = None) -> Tokens:
    kept = _first(lengths, ids)
    kinds = np.zeros(kept.sum(), np.int8) if types is None else types[kept].astype(np.int8)
    return Tokens(ids[kept].astype(np.int32), kinds, lengths.astype(np.int64))


def _by_row(arrays: dict[str, Array], real: Rows, model: Any, head: Head) -> Unpadded | None:
    ids, counts = arrays["input_ids"], np.ones(len(real))
    lengths = real if head is Head.LABELS else np.full_like(real, ids.shape[1])
    tokens = _tokens(ids, lengths, arrays.get("token_type_ids"))
    if head is Head.ANSWERS:
        if not arrays.keys() >= _FURTHER[head]:
            return None
        labels = np.stack([arrays["start_positions"].ravel(), arrays["end_positions"].ravel()], 1).clip(0)
        return Unpadded(Sequences(tokens, tokens), labels, counts, real) if labels.max() < ids.shape[1] else None
    labels = arrays.get("labels", np.zeros(len(real), np.int64))
    if model.config.num_labels > 1 and labels.dtype == np.int64 and labels.size == len(real):
        labels = labels.ravel()
        _require_below(labels, model.config.num_labels, "num_labels")
        counts = labels != IGNORED
    return Unpadded(Sequences(tokens, tokens), labels, counts, real)


def _by_token(arrays: dict[str, Array], real: Rows, model: Any, head: Head) -> Sequences | None:
    ids, source = arrays["input_ids"], None
    labels, types = arrays.get("labels", np.full_like(ids, IGNORED)), arrays.get("token_type_ids")
    if labels.dtype != np.int64 or labels.ndim != 2 or (head is Head.CAUSAL and types is not None):
        return None
    if head is Head.SEQ2SEQ:
        source, types = _tokens(ids, real), None
        ids = arrays["decoder_input_ids"] if "decoder_input_ids" in arrays else _shifted(model, labels)
        real = np.cumprod(arrays.get("decoder_attention_mask", np.ones_like(ids)) != 0, 1).sum(1)
    if ids.shape != labels.shape:
        return None
    if head is Head.CAUSAL:
        labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
    _require_below(labels, *_outputs(model, head))
    ends = ((labels != IGNORED) * np.arange(1, labels.shape[1] + 1)).max(1).clip(1)
    if (ends > real).any():
        return None
    # A decoder's tokens after its last target change nothing.
    inputs = _tokens(ids, ends if head in (Head.CAUSAL, Head.SEQ2SEQ) else real, types)
    targets = np.where(labels == IGNORED, NO_TARGET, labels)[_first(inputs.lengths, labels)]
    return Sequences(inputs, inputs.with_ids(targets.astype(np.int32)), source)


def _shifted(model: Any, labels: Array) -> Array:
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return shift(labels=torch.from_numpy(labels)).numpy()
    return labels[:, :0]


def _outputs(model: Any, head: Head) -> tuple[int, str]:
    if head is Head.TAGS:
        return model.config.num_labels, "num_labels"
    return model.config.get_text_config(decoder=True).vocab_size, "vocabulary"


def _require_below(labels: Array, count: int, name: str) -> None:
    wrong = labels[(labels != IGNORED) & ((labels < 0) | (labels >= count))]
    if len(wrong):
        raise DataError(
            f"The label {wrong[0]} is out of range: the model takes 0 to {count - 1}. Give the model a larger {name}, "
            "or renumber the labels. To predict for unlabelled rows, remove the label column."
        )
