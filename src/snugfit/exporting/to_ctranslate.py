"""A generative model, in CTranslate2's format."""

from pathlib import Path
from typing import Any

from snugfit.errors import ModelError
from snugfit.models.hub import quietly
from snugfit.models.source import Head, ModelSource
from snugfit.utils import extras, files


def write(source: ModelSource, head: Head, folder: Path, int8: bool) -> None:
    """config.json then holds the keys of both libraries, each of which passes over the other's."""
    converters = extras.require("ctranslate2.converters", "export", "Export to CTranslate2")
    model = source.load_trained(head)
    converter: Any = converters.TransformersConverter(source.name)
    converter.load_model = lambda *_, **__: model
    converter.load_tokenizer = lambda *_, **__: source.tokenizer
    # The converter reads this of every model of BART's line, and only the older configs have it.
    vars(model.config).setdefault("normalize_before", model.config.model_type in ("mbart", "pegasus", "m2m_100"))
    try:
        with quietly():
            converter.convert(str(folder), quantization="int8" if int8 else "float32", force=True)
    except (ValueError, NotImplementedError, AttributeError, KeyError) as error:
        cause = str(error).partition(" (supported")[0]
        raise ModelError(
            f"CTranslate2 cannot convert {source.name} ({cause}). You can serve the model without exporting it."
        ) from None
    own = files.read_json(folder / "config.json")
    source.config.save_pretrained(folder)
    files.write_json(folder / "config.json", own | files.read_json(folder / "config.json"))
    # Its `save_pretrained` refuses some settings that checkpoints ship with.
    model.generation_config.to_json_file(folder / "generation_config.json")
