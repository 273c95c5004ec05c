"""An export, dressed as a torch module so that the rest of prediction need not tell the two apart."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import ModelOutput

from snugfit.errors import ModelError
from snugfit.models.hub import quietly
from snugfit.models.source import Head, ModelSource
from snugfit.utils import extras, files

ONNX_FILE = "model.onnx"


class OnnxModel(nn.Module):
    def __init__(self, source: ModelSource) -> None:
        super().__init__()
        import onnxruntime as runtime

        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        # Its arena would keep the memory of the largest batch, and its fused norm is slower than the two parts.
        options.enable_cpu_mem_arena = False
        self.runner = runtime.InferenceSession(
            source.folder / ONNX_FILE, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )
        self.config = source.config

    def can_generate(self) -> bool:
        return False

    def forward(self, **inputs: Tensor) -> Any:
        zeros = torch.zeros_like(inputs["input_ids"])
        fed = {wanted.name: inputs.get(wanted.name, zeros).numpy() for wanted in self.runner.get_inputs()}
        found = zip(self.runner.get_outputs(), self.runner.run(None, fed), strict=True)
        return ModelOutput({output.name: torch.from_numpy(array) for output, array in found})


class CTranslateModel(nn.Module):
    """Its `engine` takes and gives tokens by name."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__()
        import ctranslate2 as runtime

        kind = runtime.Translator if source.config.is_encoder_decoder else runtime.Generator
        self.engine = kind(str(source.folder), intra_threads=torch.get_num_threads())
        self.tokens: list[str] = files.read_json(_vocabulary(source.folder))
        self.ids = {token: place for place, token in reversed([*enumerate(self.tokens)])}
        with quietly():
            self.generation_config = GenerationConfig.from_pretrained(source.folder)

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


def load_export(source: ModelSource, head: Head) -> nn.Module:
    extras.require("ctranslate2" if writes(head) else "onnxruntime", "export", "An exported model")
    try:
        return CTranslateModel(source) if writes(head) else OnnxModel(source)
    except Exception as error:  # Each runtime fails with errors of its own.
        raise ModelError(f"Cannot load the export in {source.name}: {error}. Export or copy it again.") from None
