"""Whether a run is few-shot: it then trains on every row, and is scored by cross-validation."""

from pathlib import Path

from snugfit.config import Recipe, flag
from snugfit.data.load import LoadedData
from snugfit.errors import SettingsError
from snugfit.models import hub
from snugfit.models.pooling import is_mean_pooled

FOLDS = 4
_ROWS_A_CLASS, _USUAL_MOST_ROWS, _MOST_ROWS = 40, 1500, 20_000
# These need held-out rows, or rows and losses that the fitted output layer knows nothing of.
_RULED_OUT = ("eval_size", "fold", "split_by", "patience", "eval_every", "out_of_scope", "time", "weight", "teacher")
# Whoever gives these has a fine-tuning run in mind.
_OF_FINE_TUNING = ("lr", "epochs", "max_steps", "lora", "loss")


def is_few_shot(found: LoadedData, recipe: Recipe) -> bool:
    scan = found.training
    if recipe.few_shot is False or recipe.data_version < 4 or "few_shot" not in scan.schema.spec.settings:
        return False
    others = [
        flag(name) for name in _RULED_OUT if getattr(recipe, name) is not None and getattr(recipe, name) is not False
    ]
    others += ["--eval"] * bool(found.evaluation) + ["--keep all"] * (recipe.keep == "all")
    others += [f"a split by {scan.grouped_by!r}"] * bool(scan.grouped_by)
    others += ["--no-fit-head"] * (recipe.fit_head is False)
    if recipe.few_shot:
        if others:
            raise SettingsError(f"--few-shot cannot be combined with {others[0]}. Leave out one of the two.")
        if not 2 * FOLDS <= scan.size <= _MOST_ROWS:
            raise SettingsError(
                f"--few-shot takes {2 * FOLDS} to {_MOST_ROWS:,} rows, not {scan.size:,}. Leave out --few-shot."
            )
        return True
    is_few = 2 * FOLDS <= scan.size <= min(_USUAL_MOST_ROWS, _ROWS_A_CLASS * len(scan.schema.labels))
    is_open = not (others or found.drawn or any(getattr(recipe, name) for name in _OF_FINE_TUNING))
    if (own := scan.schema.spec.is_few_shot(scan, recipe)) is not None:
        return own and is_open and 2 * FOLDS <= scan.size <= _MOST_ROWS
    return is_few and is_open and len(scan.schema.text_columns) == 1 and _embeds(recipe.model)


def _embeds(model: str | None) -> bool:
    """The default does."""
    if model is None:
        return True
    name = str(folder) if (folder := Path(model).expanduser()).exists() else model
    return is_mean_pooled(hub.at_commit(name, hub.latest_commit(name)))
