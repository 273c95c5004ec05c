"""A saved model's config and an export's tokenizer, opened without transformers."""

from importlib.util import find_spec
from pathlib import Path

from snugfit.data.schema.outline import Outline
from snugfit.errors import ModelError
from snugfit.models import hub
from snugfit.models.saved_config import SavedConfig
from snugfit.models.source import EXPORT, ModelSource


class SavedSource(ModelSource):
    """It can build no model."""

    @property
    def form(self) -> str:
        return self.config.form


def saved_outline(name: str) -> Outline | None:
    """Of a model in a folder or in the cache. None if it takes transformers to tell."""
    folder = hub.folder_of(name)
    config = None if (folder / "adapter_config.json").exists() else SavedConfig.read(folder)
    return SavedSource(name, config, None).outline if config else None


def open_source(name: str) -> ModelSource:
    """For prediction. transformers opens whatever cannot be opened without it."""
    folder = Path(name).expanduser()
    if (folder / EXPORT).is_file() and (folder / "model.gguf").is_file():
        raise ModelError(
            f"{folder} is a GGUF export, which llama.cpp or Ollama runs. Give the run that it was made from."
        )
    if (folder / EXPORT).is_file() and (config := SavedConfig.read(folder)):
        from snugfit.models.saved_tokenizer import SavedTokenizer

        if tokenizer := SavedTokenizer.read(folder):
            return SavedSource._padded(str(folder), config, tokenizer)
    if missing := [library for library in ("torch", "transformers") if not find_spec(library)]:
        raise ModelError(
            f"Loading {name} needs {missing[0]}, which is not installed. Only an export of a common architecture, in "
            "a local folder and with 'tokenizers<1', runs without it. Run: pip install snugfit"
        )
    return ModelSource.open(name)
