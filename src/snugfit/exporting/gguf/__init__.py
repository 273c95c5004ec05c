"""A decoder as one GGUF file for llama.cpp, with a Modelfile for Ollama."""

import shutil
import subprocess
from pathlib import Path

from snugfit.errors import ModelError, SettingsError
from snugfit.exporting.gguf import architecture, modelfile
from snugfit.exporting.gguf.vocabulary import GgufVocabulary
from snugfit.models.source import Head, ModelSource
from snugfit.utils import extras, files

FILE = "model.gguf"
TYPES = ("f16", "q8_0", "q4_k_m")
# The gguf library cannot compute K-quants.
_QUANTIZER, _K_QUANT = "llama-quantize", "q4_k_m"


def write(source: ModelSource, folder: Path, kind: str) -> None:
    """Whatever can refuse the model does so before its weights are read."""
    gguf = extras.require("gguf", "export", "Export to GGUF")
    name, vocabulary = architecture.name_of(source), GgufVocabulary.of(source)
    if kind == _K_QUANT and not shutil.which(_QUANTIZER):
        raise SettingsError(
            f"--gguf {kind} needs llama.cpp's program {_QUANTIZER}, which is not on the PATH. Install llama.cpp, or "
            "give --gguf q8_0."
        )
    stored = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}.get(str(source.stored_as), "fp32")
    model, written = source.load_trained(Head.CAUSAL, stored), "f16" if kind == _K_QUANT else kind
    stops = vocabulary.stops(model.generation_config.eos_token_id)
    writer = gguf.GGUFWriter(folder / FILE, name)
    writer.add_name(folder.name.removeprefix(".").removesuffix(".partial"))
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{written.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.describe(writer, source.config)
    vocabulary.describe(writer, len(model.get_input_embeddings().weight), stops)
    try:
        architecture.write_tensors(writer, model, written)
    finally:
        writer.close()
    del model
    if kind == _K_QUANT:
        _quantize(folder / FILE, kind)
    files.write_text(folder / modelfile.NAME, modelfile.text(FILE, vocabulary, stops))


def _quantize(path: Path, kind: str) -> None:
    whole = path.rename(files.aside_of(path))
    done = subprocess.run([_QUANTIZER, whole, path, kind.upper()], capture_output=True, text=True, errors="replace")
    whole.unlink()
    if done.returncode:
        said = done.stderr.strip().splitlines()[-2:]
        raise ModelError(f"{_QUANTIZER} failed ({' '.join(said)}). Upgrade llama.cpp, or give --gguf q8_0.")
