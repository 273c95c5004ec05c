"""A script's dataset, tokenized, truncated and packed in the order that gives TRL's steps."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from snugfit.compat.sft.config import SFTConfig
from snugfit.compat.sft.layouts import MASKS, Row, RowEncoder, is_pair, of_one_row, turns_of
from snugfit.compat.sft.packing import pack
from snugfit.compat.unpadding import IGNORED
from snugfit.errors import DataError, SettingsError, is_or_are, listing, plural
from snugfit.utils.extras import require

log = logging.getLogger(__name__)
_CUT, _AIMED = "_tokens_cut", "_has_target"


def as_dataset(rows: Any) -> Any:
    """Rows as Python values, whatever format the script chose."""
    if isinstance(rows, list):
        return require("datasets", "datasets", "SFTTrainer").Dataset.from_list(rows)
    is_custom = getattr(rows, "format", {}).get("type") == "custom"
    if is_custom or not hasattr(rows, "with_format"):
        raise DataError(
            f"SFTTrainer cannot prepare a {'dataset with a transform' if is_custom else type(rows).__name__}. Give a "
            "Dataset, an IterableDataset or a list; or rows of input_ids with "
            "dataset_kwargs={'skip_prepare_dataset': True}."
        )
    return rows.with_format(None)


def first_row(rows: Any) -> Row:
    if (row := next(iter(rows), None)) is None:
        raise DataError("The dataset has no rows. Give at least one.")
    return row


def encoder_for(row: Row, tokenizer: Any, args: SFTConfig, formatter: Callable[[Any], Any] | None) -> RowEncoder:
    """`row` is a dataset's first. Settings that its layout cannot follow are refused."""
    is_tokenized = "input_ids" in row
    turns = [] if is_tokenized or formatter else turns_of(row)
    completion_only = is_pair(row) if args.completion_only_loss is None else args.completion_only_loss
    if images := row.keys() & {"image", "images"}:
        raise DataError(f"SFTTrainer trains on text alone. Remove the column {listing(images)}, or use Trainer.")
    if formatter and is_tokenized:
        log.warning("The rows have input_ids, so formatting_func is not used.")
    elif formatter and completion_only:
        raise SettingsError(
            "formatting_func gives one text, with no completion. Leave it out, or give completion_only_loss=False."
        )
    if args.completion_only_loss and not (is_pair(row) or row.keys() & {"completion_mask", "labels"}):
        log.warning("The rows have no prompt and completion, so completion_only_loss masks no token.")
    if not completion_only and "completion_mask" in row and "labels" not in row and args.completion_only_loss is None:
        log.warning("The column 'completion_mask' is used only with completion_only_loss=True.")
    if args.assistant_only_loss and not (turns or (is_tokenized and row.keys() & {"assistant_masks", "labels"})):
        raise SettingsError("assistant_only_loss needs conversations. Give rows of messages, or leave it out.")
    if turns and not tokenizer.chat_template:
        raise SettingsError("The rows are conversations, but the tokenizer has no template. Give chat_template_path.")
    if odd := sorted({"human", "gpt"}.intersection(turn.get("role") for turn in turns)):
        log.warning(
            f"The roles {listing(odd)} reach the chat template as they are. Most expect 'user' and 'assistant'."
        )
    if "labels" not in row and not all(row.get("attention_mask", ())):
        log.warning("The rows are padded and have no labels, so the padding is trained too. Leave out the padding.")
    formatter = of_one_row(formatter, row) if formatter and not is_tokenized else None
    return RowEncoder(tokenizer, args.dataset_text_field, formatter, completion_only, args.assistant_only_loss)


def prepared(rows: Any, encoder: RowEncoder, args: SFTConfig, packs: bool, name: str) -> Any:
    first, is_stream = first_row(rows), not hasattr(rows, "__len__")
    if "seq_lengths" in first:
        return rows
    workers = {} if is_stream else {"num_proc": args.dataset_num_proc}
    length = args.max_length if not packs or args.packing_strategy == "bfd" else None
    kept = slice(-length, None) if length and args.truncation_mode == "keep_end" else slice(length)
    stale = [column for column in (*MASKS, "attention_mask", "input_ids", "labels") if column in first]
    rows = rows.map(partial(_encoded, encoder, kept), remove_columns=stale, **workers)
    drops = not packs and length is not None
    if is_stream:
        rows = rows.filter(partial(_passes, f"the {name} data", length, drops, set()))
    else:
        cut, aimed = (np.array(rows[column][:]) for column in (_CUT, _AIMED))
        _report(cut, aimed, name, length, drops)
        rows = rows.select(np.flatnonzero(aimed)) if drops and not aimed.all() else rows
    rows = rows.remove_columns([_CUT, _AIMED])
    if packs:
        rows = rows.select_columns(["input_ids", "labels"])
        rows = rows.shuffle(seed=args.seed) if args.shuffle_dataset else rows
        packer = partial(pack, length=args.max_length or 0, strategy=args.packing_strategy)
        rows = rows.map(packer, batched=True, **workers)
    return rows.shuffle(seed=args.seed) if args.shuffle_dataset else rows


def _encoded(encoder: RowEncoder, kept: slice, row: Row) -> Row:
    ids, labels = encoder(row)
    found = {"input_ids": ids[kept], "labels": labels[kept]}
    return found | {_CUT: len(ids) - len(found["labels"]), _AIMED: any(one != IGNORED for one in found["labels"])}


def _report(cut: Any, aimed: Any, name: str, length: int | None, drops: bool) -> None:
    total, tokens = plural(len(cut), f"{name} row"), int(cut.sum())
    if not aimed.any():
        raise DataError(f"None of the {total} has a target within max_length={length}. Give a higher max_length.")
    if count := int(np.count_nonzero(cut)):
        log.warning(
            f"{count:,} of {total} {is_or_are(count)} longer than max_length={length}, so "
            f"{plural(tokens, 'token')} {is_or_are(tokens)} cut. Give a higher max_length to keep all."
        )
    if count := int(np.count_nonzero(~aimed)):
        fate = "left out" if drops else "not trained on"
        log.warning(f"{count:,} of {total} {is_or_are(count)} left with no target, and so {fate}.")


def _passes(name: str, length: int | None, drops: bool, said: set[str], row: Row) -> bool:
    """A stream cannot be counted beforehand, so each kind of loss is reported once, when it is met."""
    found = {f"are longer than max_length={length}, and are cut"} if row[_CUT] else set()
    for text in (found if row[_AIMED] else found | {"are left with no target"}) - said:
        said.add(text)
        log.warning(f"Some rows of {name} {text}.")
    return row[_AIMED] or not drops
