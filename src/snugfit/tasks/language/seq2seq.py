"""An encoder reads one text and a decoder writes another."""

from collections.abc import Sequence

from snugfit.data.examples import Examples
from snugfit.data.store.sequences import Encoded, Sequences
from snugfit.data.store.tokens import Tokens, portions, tokenize
from snugfit.metrics.text import TOKEN_NAMES
from snugfit.tasks.language.problem import LanguageProblem
from snugfit.tasks.language.reader import target_of


class Seq2Seq(LanguageProblem):
    usual_target_length = 256

    @property
    def metric_names(self) -> tuple[str, ...]:
        return (*self.text_metric_names, *TOKEN_NAMES)

    @property
    def first(self) -> int:
        """The id that the decoder starts from."""
        known = getattr(self.source.config, "decoder_start_token_id", None)
        return self.source.config.pad_token_id if known is None else known

    def encode(self, examples: Examples) -> Encoded:
        source, cut = tokenize(self.tokenizer, examples.texts, self.limits.max_length, self.limits.keep)
        room, whole = (self.limits.max_target_length or self.usual_target_length) - 1, []
        texts = [target_of(references) for references in examples.targets]
        for start, end in portions([(text,) for text in texts]):
            rows = self.tokenizer(text_target=texts[start:end], verbose=False)["input_ids"]
            whole += [ids[:-1] if ids[-1:] == [self.end] else ids for ids in rows]
        targets = [[*ids[:room], self.end] for ids in whole]
        inputs = Tokens.of([[self.first, *ids[:-1]] for ids in targets])
        return Encoded.of(Sequences(inputs, Tokens.of(targets), source), cut, sum(len(ids) > room for ids in whole))

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> tuple[Tokens, int]:
        return tokenize(self.tokenizer, [(text,) for text in texts], self.limits.max_length, self.limits.keep)
