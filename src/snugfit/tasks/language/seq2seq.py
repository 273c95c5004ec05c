"""An encoder reads one text and a decoder generates another."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.data.store.literals import encode
from snugfit.data.store.sequences import Encoded, Sequences
from snugfit.data.store.tokens import Tokens, portions, tokenize, tokenize_by_words
from snugfit.metrics.text import TOKEN_NAMES
from snugfit.models.source import Model, ModelSource
from snugfit.tasks.language import languages
from snugfit.tasks.language.problem import LanguageProblem, Limits
from snugfit.tasks.language.reader import target_of


class Seq2Seq(LanguageProblem):
    usual_target_length = 256

    def __init__(self, source: ModelSource, schema: Schema, limits: Limits) -> None:
        super().__init__(source, schema, limits)
        if limits.source_language:
            self.tokenizer.src_lang, self.tokenizer.tgt_lang = limits.source_language, limits.target_language

    @classmethod
    def for_training(cls, source: ModelSource, schema: Schema, recipe: Recipe) -> LanguageProblem:
        if recipe.data_version > 1:
            columns, given = (
                (schema.text_columns, schema.label_columns),
                (recipe.source_language, recipe.target_language),
            )
            read, written = languages.settle(source.tokenizer, source.name, columns, given)
            recipe = replace(recipe, source_language=read, target_language=written)
        return super().for_training(source, schema, recipe)

    @property
    def metric_names(self) -> tuple[str, ...]:
        return (*self.text_metric_names, *TOKEN_NAMES)

    @property
    def first(self) -> int:
        """The id that the decoder starts from."""
        if self._code is not None and self._code_comes_last:
            return self._code
        known = getattr(self.source.config, "decoder_start_token_id", None)
        return self.source.config.pad_token_id if known is None else known

    def encode(self, examples: Examples) -> Encoded:
        read, texts = self.sides(examples)
        sources = [(text,) for text in read]
        source, cut = tokenize_by_words(self.lexicon, self.tokenizer, sources, self.limits.max_length, self.limits.keep)
        room, whole = (self.limits.max_target_length or self.usual_target_length) - 1, []
        closing = [self.end, self._code] if self._code is not None and self._code_comes_last else [self.end]
        for start, end in portions([(text,) for text in texts]):
            rows = self._target_ids(texts[start:end], room)
            whole += [ids[: -len(closing)] if ids[-len(closing) :] == closing else ids for ids in rows]
        targets = [[*ids[:room], self.end] for ids in whole]
        inputs = Tokens.of([[self.first, *ids[:-1]] for ids in targets])
        return Encoded.of(Sequences(inputs, Tokens.of(targets), source), cut, sum(len(ids) > room for ids in whole))

    def _target_ids(self, texts: Sequence[str], room: int) -> list[list[int]]:
        """A lexicon knows a target's tokens only if they are those of a source."""
        rows: list[list[int]] = [[] for _ in texts]
        if self.lexicon and self.lexicon.is_on and not hasattr(self.tokenizer, "_switch_to_target_mode"):
            known, _, lengths = self.lexicon.assemble([(text,) for text in texts], room)
            rows = [known[start:end].tolist() for start, end in pairwise([0, *lengths.cumsum().tolist()])]
        if left := [place for place, ids in enumerate(rows) if not ids]:
            found = encode(self.tokenizer, [texts[place] for place in left], as_target=True, verbose=False)
            for place, ids in zip(left, found["input_ids"], strict=True):
                rows[place] = ids
        return rows

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        targets = [target_of(references) for references in examples.targets]
        return self.bare([text for (text,) in examples.texts]), self.bare(targets)

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> tuple[Tokens, int]:
        rows = [(text,) for text in self.bare(texts)]
        return tokenize(self.tokenizer, rows, self.limits.max_length, self.limits.keep)

    def decode(self, ids: Sequence[int]) -> str:
        """M2M100's tokenizer does not always count its language codes as special."""
        return super().decode([one for one in ids if one != self._code])

    def steer(self, model: Model) -> None:
        if self._code is not None and self._code_comes_last:
            model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = self._code
        elif self._code is not None:
            model.generation_config.forced_bos_token_id = self._code

    @cached_property
    def _target_frame(self) -> list[int]:
        return self.tokenizer(text_target="")["input_ids"]

    @cached_property
    def _code(self) -> int | None:
        """The id of the target's language."""
        return (
            next((one for one in self._target_frame if one != self.end), None) if self.limits.target_language else None
        )

    @property
    def _code_comes_last(self) -> bool:
        """In the first mBART, whose decoder starts from it."""
        return self._target_frame[-1] != self.end
