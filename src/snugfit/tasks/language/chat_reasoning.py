"""An assistant's reasoning: where a turn has it, and what a chat template does with it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from snugfit.data.conversations import Turn
from snugfit.data.store.literals import MARK

# The keys from which templates read it.
_KEYS = ("reasoning_content", "thinking", "reasoning")
_OPENING = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*$")
_PROBE = "probe_thought"


@dataclass(frozen=True)
class Thought:
    """A turn's reasoning and its answer. `block` is the reasoning in its tags, as it stands before the answer."""

    text: str
    block: str
    answer: str


@dataclass(frozen=True)
class Reasoning:
    """`cue` is a question as the template writes it for a model to answer. `answer` writes it with this answer."""

    cue: str
    answer: Callable[[Turn], str]

    @cached_property
    def is_opened(self) -> bool:
        """Whether the cue ends inside a thought, which the model must then close."""
        return bool(_OPENING.search(self.cue))

    @cached_property
    def tags(self) -> tuple[str, str]:
        name = found[1] if (found := _OPENING.search(self.cue)) else "think"
        return f"<{name}>", f"</{name}>"

    @cached_property
    def key(self) -> str | None:
        """That of a turn, from which the template writes its reasoning."""
        return next((key for key in _KEYS if _PROBE in self.answer({"content": "!", key: _PROBE})), None)

    @cached_property
    def is_added(self) -> bool:
        """Whether the model reasons, but its template writes none of that. It is then put between cue and answer."""
        return not self.key and (self.is_opened or _PROBE not in self.answer({"content": _PROBE.join(self.tags) + "!"}))

    @cached_property
    def inside(self) -> str:
        """What the template writes between a turn's reasoning and its answer."""
        text = self.answer({"content": "probe_answer", self.key: _PROBE}) if self.key else ""
        return text.partition(_PROBE)[2].partition("probe_answer")[0]

    def of(self, turn: Turn) -> Thought:
        """From a key of its own, or from the start of the content."""
        (opening, closing), content = self.tags, turn["content"]
        given = (turn.get("reasoning_content") or turn.get("thinking") or "") if turn["role"] == "assistant" else None
        before, found, after = content.lstrip().partition(closing)
        if given == "" and found and (self.is_opened or before.startswith(opening)):
            text, answer = before.removeprefix(opening), after.lstrip()
            return Thought(text.strip(), opening + text + closing + after[: len(after) - len(answer)], answer)
        text = str(given or "").strip()
        return Thought(text, f"{opening}\n{text}\n{closing}\n\n", content)

    def placed(self, turn: Turn, *, is_last: bool) -> Turn:
        """The turn as the template takes it."""
        thought, bare = self.of(turn), {key: value for key, value in turn.items() if key not in _KEYS}
        if turn["role"] != "assistant":
            return bare
        if not self.key:
            return bare | {"content": thought.answer} if self.is_added and is_last else turn
        # A mark makes no token, but has the template open the thought as its cue does.
        text = thought.text or MARK * (self.is_opened and is_last)
        return bare | {"content": thought.answer} | ({self.key: text} if text else {})

    def after_cue(self, thought: Thought) -> str:
        """What the model writes before its answer, where the reasoning `is_added`."""
        if not self.is_opened:
            return thought.block if thought.text else ""
        rest = thought.block.removeprefix(self.tags[0])
        return rest.removeprefix(self.cue[len(self.cue.rstrip()) :])
