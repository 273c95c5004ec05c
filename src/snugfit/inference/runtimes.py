"""An export in its runtime. Neither needs torch."""

from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.errors import ModelError
from snugfit.metrics import Array
from snugfit.models.source import Head, ModelSource
from snugfit.runtime import threads
from snugfit.utils import extras, files

ONNX_FILE = "model.onnx"


class OnnxModel:
    def __init__(self, source: ModelSource) -> None:
        import onnxruntime as runtime

        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads.count(), 3
        # Its arena would keep the memory of the largest batch, and its fused norm is slower than the two parts.
        options.enable_cpu_mem_arena = False
        self.runner = runtime.InferenceSession(
            source.folder / ONNX_FILE, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )
        self.config = source.config

    def logits(self, tokens: Tokens) -> Array:
        """Of padded rows. An answer's start and end are the last axis."""
        ids, real = tokens.padded(self.config.pad_token_id or 0)
        types = np.zeros_like(ids)
        types[real] = tokens.types
        inputs = {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": types}
        fed = {wanted.name: inputs.get(wanted.name, np.zeros_like(ids)) for wanted in self.runner.get_inputs()}
        found = self.runner.run(None, fed)
        return found[0] if len(found) == 1 else np.stack(found, -1)

    def logits_of_one(self, inputs: dict[str, Array]) -> Array:
        """Of one image or clip."""
        return self.runner.run(None, {name: array[None] for name, array in inputs.items()})[0][0]

    def at_targets(self, batch: Sequences) -> Array:
        """The logits of the tokens that have a target."""
        grid, cells = self.logits(batch.inputs), np.flatnonzero(batch.inputs.padded(0)[1])[batch.places]
        return grid.reshape(-1, grid.shape[-1])[cells]


class _GenerationConfig(dict[str, Any]):
    """As in transformers, what is not set is None."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)


class CTranslateModel:
    """Its `engine` takes and gives tokens by name."""

    def __init__(self, source: ModelSource) -> None:
        import ctranslate2 as runtime

        kind = runtime.Translator if source.config.is_encoder_decoder else runtime.Generator
        self.engine = kind(str(source.folder), intra_threads=threads.count())
        self.tokens: list[str] = files.read_json(_vocabulary(source.folder))
        self.ids = {token: place for place, token in reversed([*enumerate(self.tokens)])}
        self.config = source.config
        self.generation_config = _GenerationConfig(files.read_json(source.folder / "generation_config.json"))

    def spelt(self, ids: Any) -> list[str]:
        return [self.tokens[place] for place in ids]


def _vocabulary(folder: Path) -> Path:
    return next((path for path in folder.glob("*_vocabulary.json")), folder / "vocabulary.json")


def export_bytes(folder: Path) -> int:
    """Of its weights, for either runtime."""
    return sum(path.stat().st_size for path in folder.glob("model.*"))


def writes(head: Head) -> bool:
    """Such a model goes to CTranslate2, and any other to ONNX."""
    return head in (Head.SEQ2SEQ, Head.CAUSAL)


def load_export(source: ModelSource, head: Head) -> OnnxModel | CTranslateModel:
    extras.require("ctranslate2" if writes(head) else "onnxruntime", "export", "An exported model")
    try:
        return CTranslateModel(source) if writes(head) else OnnxModel(source)
    except Exception as error:  # Each runtime fails with errors of its own.
        raise ModelError(f"Cannot load the export in {source.name}: {error}. Export or copy it again.") from None
