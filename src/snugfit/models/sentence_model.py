"""How a model turns a text into an embedding, in the files that sentence-transformers reads and writes."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugfit.errors import ModelError, listing
from snugfit.models import hub
from snugfit.models.source import ModelSource
from snugfit.utils import files

MODULES = "modules.json"
_TRANSFORMER, _MODEL, _POOLING = "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling"
# By its key in the long-standing form of a pooling config. The later form has the name itself.
_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_lasttoken": "lasttoken"}
# These models were trained with prompts, which only their cards name.
_E5 = re.compile(r"(?i)(^|[/\\])(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?(@.*)?$")


@dataclass(frozen=True)
class SentenceModel:
    """`by_dot_product` says that it is compared that way and not by cosine, which differs only unless `normalises`."""

    pooling: str = "mean"
    normalises: bool = True
    query_prompt: str = ""
    document_prompt: str = ""
    max_length: int | None = None
    lowers: bool = False
    by_dot_product: bool = False

    @classmethod
    def of(cls, source: ModelSource) -> "SentenceModel":
        """A model with no such files takes the mean of its tokens or, if it is a decoder, the last."""
        if source.adapter and not has_modules(source):
            return cls.of(source.adapter.base)
        if source.form == "encoder-decoder":
            raise _refusal(source, "is an encoder-decoder")
        found = cls("lasttoken" if source.form == "decoder" else "mean")
        if _E5.search(source.name):
            found = replace(found, query_prompt="query: ", document_prompt="passage: ")
        try:
            return found._as_saved(source) if has_modules(source) else found
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ModelError(
                f"Cannot read the sentence-transformers files of {source.name} ({type(error).__name__}: {error}). Save "
                "or copy the whole model again."
            ) from None

    def _as_saved(self, source: ModelSource) -> "SentenceModel":
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in _read(source, MODULES)}
        if others := [name for name in modules if name not in ("Transformer", "Pooling", "Normalize")]:
            raise _refusal(source, f"has the sentence-transformers module {listing(others)}")
        pooling, own = _read(source, f"{modules['Pooling']}/config.json"), _read(source, _MODEL, {})
        modes = pooling.get("pooling_mode") or [_MODES.get(k, k) for k, on in pooling.items() if "_mode_" in k and on]
        modes = [modes] if isinstance(modes, str) else modes
        if len(modes) != 1 or modes[0] not in _MODES.values():
            raise _refusal(source, f"pools by {listing(modes)}")
        prompts = {name: text for name, text in (own.get("prompts") or {}).items() if text}
        usual = prompts.get(own.get("default_prompt_name"))
        query = prompts.get("query", usual)
        document = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), usual)
        if (query or document) and not pooling.get("include_prompt", True):
            raise _refusal(source, "leaves its prompt out of the pooling")
        prompted = replace(self, query_prompt=query or "", document_prompt=document or "") if prompts else self
        transformer = _read(source, _TRANSFORMER, {})
        return replace(
            prompted,
            pooling=modes[0],
            normalises="Normalize" in modules,
            max_length=transformer.get("max_seq_length"),
            lowers=bool(transformer.get("do_lower_case")),
            by_dot_product=own.get("similarity_fn_name") == "dot",
        )

    def length_for(self, source: ModelSource, wanted: int | None = None) -> int:
        """The later form of these files keeps the limit in the tokenizer."""
        own = self.max_length or source.tokenizer.model_max_length
        return source.max_length(wanted, own if self.max_length or has_modules(source) else min(own, 512))

    def symmetric(self) -> "SentenceModel":
        """For texts that are compared with their like."""
        return replace(self, document_prompt=self.query_prompt)

    def prompted(self, text: str, as_query: bool) -> str:
        text = (self.query_prompt if as_query else self.document_prompt) + text
        return text.lower() if self.lowers else text

    def write(self, folder: Path, width: int) -> None:
        """In the form that every release since 2.0 loads."""
        kinds = {"Transformer": "", "Pooling": _POOLING} | ({"Normalize": "2_Normalize"} if self.normalises else {})
        modules = [
            {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for place, (kind, path) in enumerate(kinds.items())
        ]
        files.write_json(folder / MODULES, modules)
        files.write_json(folder / _TRANSFORMER, {"max_seq_length": self.max_length, "do_lower_case": self.lowers})
        own = {
            "prompts": {"query": self.query_prompt, "document": self.document_prompt},
            "default_prompt_name": "document" if self.document_prompt else None,
            "similarity_fn_name": "dot" if self.by_dot_product else "cosine",
        }
        files.write_json(folder / _MODEL, own)
        (folder / _POOLING).mkdir(exist_ok=True)
        modes = {key: mode == self.pooling for key, mode in _MODES.items()}
        files.write_json(folder / _POOLING / "config.json", {"word_embedding_dimension": width, **modes})


def has_modules(source: ModelSource) -> bool:
    if source.commit:
        hub.download(source.pinned, [MODULES], if_there=True)
    return (source.folder / MODULES).is_file()


def _read(source: ModelSource, name: str, default: Any = None) -> Any:
    if source.commit:
        hub.download(source.pinned, [name], if_there=default is not None)
    return files.read_json(source.folder / name) if default is None or (source.folder / name).is_file() else default


def _refusal(source: ModelSource, cause: str) -> ModelError:
    return ModelError(
        f"{source.name} {cause}, which snugfit cannot embed with. It takes an encoder or a decoder with mean, CLS or "
        "last-token pooling, such as sentence-transformers/all-MiniLM-L6-v2."
    )
