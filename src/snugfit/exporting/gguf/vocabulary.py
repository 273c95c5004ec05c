"""A tokenizer in GGUF's terms. llama.cpp has each way of splitting text built in, so the file can only name one."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from snugfit.errors import ModelError
from snugfit.models.source import ModelSource

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the pre-tokenizer's steps, and whether a word in the vocabulary is taken whole.
_SPLITTERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
}
_SPACE = "\u2581"


@dataclass(frozen=True)
class GgufVocabulary:
    """`saved` is the tokenizer's JSON. It is byte-level BPE if it has a `splitter`, or else SentencePiece's BPE."""

    tokenizer: Any
    saved: dict[str, Any]
    splitter: str | None

    @classmethod
    def of(cls, source: ModelSource) -> "GgufVocabulary":
        tokenizer = source.tokenizer
        saved = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"model": {"type": None}}
        if (model := saved["model"])["type"] == "BPE":
            steps = tuple(map(_step_name, _steps(saved["pre_tokenizer"], "pretokenizers")))
            changes = {_step_name(step) for step in _steps(saved["normalizer"], "normalizers")}
            if (splitter := _SPLITTERS.get((steps, bool(model.get("ignore_merges"))))) and changes <= {"NFC"}:
                return cls(tokenizer, saved, splitter)
            if model.get("byte_fallback") and "spaces" in {*steps, *changes} <= {"spaces", " ", "Prepend"}:
                return cls(tokenizer, saved, None)
        raise ModelError(
            f"The tokenizer of {source.name} splits text in a way that snugfit cannot name in a GGUF file. It knows "
            "those of GPT-2, SmolLM, Llama 3 and Qwen, and SentencePiece's BPE. Leave out --gguf for another export."
        )

    @cached_property
    def template(self) -> str | None:
        return self.tokenizer.get_chat_template() if self.tokenizer.chat_template else None

    def rendered(self, *turns: tuple[str, str]) -> str:
        """A conversation, up to the start of the next answer."""
        messages = [{"role": role, "content": content} for role, content in turns]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    @cached_property
    def adds_start(self) -> bool:
        """llama.cpp then puts the token before each prompt, in place of the template's own."""
        start = self.tokenizer.bos_token
        is_added = self.tokenizer("a")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return is_added and (not self.template or self.rendered(("user", "a")).startswith(start))

    def stops(self, given: int | list[int] | None) -> list[int]:
        """`given` are those of the generation config."""
        listed = [*(given if isinstance(given, list) else [given]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(listed) if token is not None]

    def describe(self, writer: Any, size: int, stops: list[int]) -> None:
        """`size` is the embedding's, which may have rows that no token uses."""
        tokens, kinds = zip(*self._tokens(size), strict=True)
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in self.saved["model"]["merges"]]
        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_tokenizer_pre(self.splitter or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        if self.splitter:
            writer.add_token_merges([*map(" ".join, merges)])
        else:  # SentencePiece joins first the pair whose token has the highest score.
            ranks = {"".join(merge): rank for rank, merge in reversed([*enumerate(merges)])}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self.tokenizer.tokenize("a")[0].startswith(_SPACE))
        for name in ("bos", "unk", "pad"):
            if (token := getattr(self.tokenizer, f"{name}_token_id")) is not None:
                getattr(writer, f"add_{name}_token_id")(token)
        for add, token in zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
        ):
            add(token)
        writer.add_add_bos_token(self.adds_start)
        writer.add_add_eos_token(False)
        if self.template:
            writer.add_chat_template(self.template)

    def _tokens(self, size: int) -> list[tuple[str, Any]]:
        from gguf import TokenType

        found = {
            place: (token, TokenType.BYTE if not self.splitter and re.fullmatch("<0x..>", token) else TokenType.NORMAL)
            for token, place in self.saved["model"]["vocab"].items()
        }
        for added in self.saved["added_tokens"]:
            if added["special"]:
                found[added["id"]] = added["content"], TokenType.CONTROL
            else:  # llama.cpp looks for these in the text as it is written.
                found[added["id"]] = (
                    added["content"].replace(_SPACE, _SPACE if self.splitter else " "),
                    TokenType.USER_DEFINED,
                )
        return [found.get(place, (f"[PAD{place}]", TokenType.UNUSED)) for place in range(size)]


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return part.get(key, [part]) if part else []


def _step_name(step: dict[str, Any]) -> str:
    kind, pattern = step["type"], "".join(step.get("pattern", {}).values())
    if kind == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if kind == "Digits" and step["individual_digits"]:
        return "digits"
    if kind == "Metaspace" or (kind == "Replace" and (pattern, step["content"]) == (" ", _SPACE)):
        return "spaces"
    return pattern if kind == "Split" else kind
