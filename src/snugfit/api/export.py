"""`snugfit.export`: a model for ONNX Runtime or CTranslate2, checked against the original; or for llama.cpp."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.resources import files as package_files
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from snugfit.config import Execution
from snugfit.config.settings import parsed
from snugfit.config.values import one_of, show_size
from snugfit.data.examples import Examples
from snugfit.data.formats.sources import Source
from snugfit.data.schema import Schema
from snugfit.errors import FolderError, ModelError, SettingsError, listing
from snugfit.exporting import gguf as to_gguf
from snugfit.exporting import held_out, to_ctranslate, to_onnx
from snugfit.exporting.trial import HeldOutResult
from snugfit.inference import runtimes
from snugfit.inference.predictor import Predictor
from snugfit.inference.run import Run
from snugfit.inference.running import open_predictor
from snugfit.models.saved_source import open_source
from snugfit.models.saving import writing
from snugfit.models.source import EXPORT, SCOPE, ModelSource
from snugfit.runs import manifest
from snugfit.runs.folder import RunFolder
from snugfit.tasks.registry import MINIMISE, direction_of
from snugfit.utils import files
from snugfit.utils.messages import showing_messages

log = logging.getLogger(__name__)
# Rounding turns a rare near-tie, and a generated text then goes its own way. More is a fault of the conversion.
_LEAST_FP32_AGREEMENT, _LOSS_TOLERANCE = 0.9, 0.01
_NOTABLE_FALL = 0.01


@dataclass(frozen=True)
class Export:
    """What `export` wrote. Each pair has the original's figure and then the export's, on this machine's CPU.

    Print it for a table, or pass it to `load`.

    Attributes:
        path: The export's folder.
        runtime: `onnx`, `ctranslate2` or `gguf`.
        int8: Whether the weights are quantized.
        rows: The number of rows that the two models were compared on. A GGUF file is not run, so it has none, and its
            `agreement` and `rows_a_second` are NaN.
        agreement: The share of those rows on which they give the same answer.
        bytes: The sizes of the weights.
        rows_a_second: The speeds.
        scores: A pair for each metric. Empty if there were no labelled rows.

    Example:
        ```python
        import snugfit

        exported = snugfit.export("runs/support", "exports/support")
        print(exported.agreement, exported.scores["accuracy"])
        ```
    """

    path: Path
    runtime: str
    int8: bool
    rows: int
    agreement: float
    bytes: tuple[int, int]
    rows_a_second: tuple[float, float]
    scores: dict[str, tuple[float, float]]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        (size, new_size), (speed, new_speed) = self.bytes, self.rows_a_second
        if not self.rows:
            return f"Wrote {show_size(new_size)} in {self.path}. The original has {show_size(size)}."
        rows = [
            ("", "original", f"{self.runtime}{' int8' * self.int8}", "change"),
            ("size", show_size(size), show_size(new_size), f"x{new_size / size:.2f}"),
            ("speed, rows/s", f"{speed:,.1f}", f"{new_speed:,.1f}", f"x{new_speed / speed:.2f}"),
            *((name, f"{old:.4f}", f"{new:.4f}", f"{new - old:+z.4f}") for name, (old, new) in self.scores.items()),
        ]
        table = "\n".join(f"{name:<18}{old:>10}{new:>18}{change:>10}" for name, old, new, change in rows)
        return f"{table}\nBoth give the same answer for {round(self.agreement * self.rows):,} of {self.rows:,} rows."


def export(
    run: str | PathLike[str], out: str | PathLike[str], *, int8: bool = False, data: Source = None,
    overwrite: bool = False, quiet: bool = False, gguf: bool | Literal["f16", "q8_0", "q4_k_m"] = False,
) -> Export:  # fmt: skip
    """Convert a model for faster inference on a CPU, and check it against the original.

    Generative models go to CTranslate2, and all others to ONNX Runtime. It needs the `export` extra.

    Args:
        run: A `Run`, a run folder or a Hugging Face model folder.
        out: The folder to write. `load` opens it.
        int8: Quantize the weights to 8 bits.
        data: Labelled rows to compare the two models on. By default, held-out rows that the run stored.
        overwrite: Replace an earlier export in `out`.
        quiet: Hide progress and information. Warnings are still shown.
        gguf: Write a GGUF file of this type for llama.cpp, and a Modelfile for Ollama. True stands for `f16`.

    Returns:
        An `Export` with the size, speed and scores of both models.

    Raises:
        ModelError: The model cannot be converted, or without `int8` its outputs differ from the original's.

    Example:
        ```python
        import snugfit

        exported = snugfit.export("runs/support", "exports/support-int8", int8=True)
        print(snugfit.load(exported).predict("I was charged twice")["label"])
        ```
    """
    folder = Path(out).expanduser()
    with showing_messages(quiet):
        _refuse_to_replace(folder, overwrite)
        opened = Run(run, "cpu")
        if gguf:
            return _export_gguf(opened, folder, "f16" if gguf is True else gguf, int8 or data is not None)
        run, original = opened.path, opened._predictor
        source, head = original.source, original.source.head_for(original.schema.spec)
        _refuse_export(source, run)
        if head.reads_media and head.has_vocabulary:
            raise ModelError(f"{original.schema.task} has no export. You can serve the model as it is: snugfit serve")
        rows = held_out.read(data, original) if data is not None else held_out.stored(RunFolder(run))
        if not rows:
            log.warning(
                f"{run} has no stored validation or test rows, so the export is not scored. To score it, give --data."
            )
        if (source.folder / SCOPE).is_file():
            log.warning("An export gives only logits, so its predictions have no out_of_scope score.")
        schema, examples = rows or _stand_ins(original)
        before = HeldOutResult.of(original, schema, examples, labelled=bool(rows))
        save_beside = original.files_beside()
        del original, opened
        runtime, writer = ("ctranslate2", to_ctranslate) if runtimes.writes(head) else ("onnx", to_onnx)
        log.info(f"Converting to {runtime} ...")
        with _staged(folder) as staged:
            writer.write(source, head, staged, int8)
            save_beside(staged)
            _add_the_rest(source, staged)
            after = HeldOutResult.of(open_predictor(str(staged), Execution()), schema, examples, labelled=bool(rows))
            sizes = source.weight_bytes, runtimes.export_bytes(staged)
            scores = {name: (old, after.scores[name]) for name, old in before.scores.items() if name in after.scores}
            speeds = before.rows_a_second, after.rows_a_second
            agreement = schema.spec.agreement(before.predictions, after.predictions)
            made = Export(folder, runtime, int8, len(after.predictions), agreement, sizes, speeds, scores)
            _judge(made)
            manifest.write(staged, EXPORT, **{name: value for name, value in asdict(made).items() if name != "path"})
    return made


def _refuse_export(source: ModelSource, run: Path) -> None:
    if source.is_export:
        raise ModelError(f"{run} is an export already, and cannot be exported again. Give the original run.")


def _export_gguf(run: Run, folder: Path, kind: str, has_other_options: bool) -> Export:
    kind = parsed("gguf", one_of(*to_gguf.TYPES), str(kind).lower())
    if has_other_options:
        raise SettingsError("A GGUF file has its own quantization, and is not scored. Leave out --int8 and --data.")
    source = open_source(run._model)
    _refuse_export(source, run.path)
    log.info("Converting to gguf ...")
    with _staged(folder) as staged:
        to_gguf.write(source, staged, kind)
        sizes = source.weight_bytes, runtimes.export_bytes(staged)
        manifest.write(staged, EXPORT, runtime="gguf", type=kind, bytes=sizes)
    if prompt := (manifest.read(source.folder) or {}).get("schema", {}).get("prompt"):
        log.warning(f"The model was trained with the prompt {prompt!r}. Fill that in for each request.")
    return Export(folder, "gguf", kind != "f16", 0, math.nan, sizes, (math.nan, math.nan), {})


def _stand_ins(predictor: Predictor) -> tuple[Schema, Examples]:
    schema = predictor.schema
    lines = (package_files("snugfit") / "examples" / "support.csv").read_text(encoding="utf-8").splitlines()[1:33]
    return schema, schema.spec.stand_ins(schema, lines)


def _add_the_rest(source: ModelSource, staged: Path) -> None:
    with writing():
        source.tokenizer.save_pretrained(staged)
        if not (staged / "config.json").exists():
            source.config.save_pretrained(staged)
    if stored := manifest.read(source.folder):
        kept: dict[str, Any] = {key: value for key, value in stored.items() if key not in ("format_version", "files")}
        manifest.write(staged, **kept | {"precision": "fp32", "storage": "fp32"})
    manifest.write(staged, EXPORT)


def _judge(made: Export) -> None:
    old, new = made.scores.get("loss", (0.0, 0.0))
    is_off = abs(new - old) > _LOSS_TOLERANCE * max(1, old) if "loss" in made.scores else False
    if not made.int8 and (is_off or ("loss" not in made.scores and made.agreement < _LEAST_FP32_AGREEMENT)):
        raise ModelError(
            f"The {made.runtime} export gives different results from the original model, so it was not saved. "
            f"Use the original model instead.\n{made}"
        )
    for name, (old, new) in [*made.scores.items()][:1]:
        if ((new - old) / max(old, 1e-9) / 3 if direction_of(name) == MINIMISE else old - new) > _NOTABLE_FALL:
            advice = " If that matters, export without --int8." * made.int8
            log.warning(f"The export scores worse than the original: {name} went from {old:.4f} to {new:.4f}.{advice}")
    before, after = made.rows_a_second
    if made.int8 and after <= before:
        log.warning(
            f"The export is smaller, but no faster on this CPU: {after:,.1f} rows a second against {before:,.1f}."
        )


def _refuse_to_replace(folder: Path, overwrite: bool) -> None:
    if folder.is_file():
        raise FolderError(f"{folder} is a file, but an export needs a folder. Choose another --out.")
    entries = RunFolder(folder).entries() if folder.is_dir() else []
    if entries and not (overwrite and (folder / EXPORT).is_file()):
        advice = "Add --overwrite to replace that export, or choose" if EXPORT in entries else "Choose"
        raise FolderError(f"{folder} is not empty: it holds {listing(entries, 4)}. {advice} another --out.")


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """The files move in only once they have passed, in place of those of an earlier export."""
    staged = files.aside_of(folder.resolve())
    try:
        files.remove(staged)
        staged.mkdir(parents=True)
        yield staged
        folder.mkdir(exist_ok=True)
        earlier = (manifest.read(folder, EXPORT) or {}).get("files", ())
        for path in [path for path in folder.iterdir() if path.name in earlier and path.name != EXPORT]:
            files.remove(path)
        for path in sorted(staged.iterdir(), key=lambda path: path.name != EXPORT):
            files.publish(path, folder / path.name)
    except OSError as error:
        raise FolderError(f"Cannot write {folder}: {error}. Free some space, or choose another --out.") from None
    finally:
        if staged.exists():
            files.remove(staged)
