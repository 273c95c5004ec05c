"""Each assistant turn as the model must write it at inference: after the template's cue, with reasoning and a stop."""

import re
from functools import cached_property
from typing import Any

from snugfit.data.conversations import Conversation, Turn, is_trained
from snugfit.data.store.literals import Literals, TokenRules, any_of
from snugfit.tasks.language.chat_format import ANSWERED, ASKED, CALLED, STAND_IN, ChatFormat, Rendered, Span


class TurnFormat(ChatFormat):
    """Many templates write a turn in one way while it is the last, and in another once it is history. An earlier turn
    that loses its reasoning or its stop token in this way is trained in a text of its own, where it is the last."""

    def __init__(self, tokenizer: Any, end: str, rules: TokenRules) -> None:
        super().__init__(tokenizer, end)
        self.rules = rules

    @cached_property
    def literals(self) -> Literals:
        """Some tokenizers do not call their turn markers special."""
        written = self._added.findall(self._tried([ASKED, ANSWERED, ASKED], ask=True))
        markers = {token for token in written if not token[0].isalnum()} - set(self.reasoning.tags)
        return self.rules.literals(self.tokenizer, markers)

    @cached_property
    def stop(self) -> str:
        """A token that also ends the reasoning would stop the model before its answer."""
        first, after = super().stop, self._tried([ASKED, ANSWERED]).partition(STAND_IN)[2]
        return next((token for token, _ in self._tokens_at(after, 0) if token not in self.reasoning.inside), first)

    @cached_property
    def stops(self) -> list[str]:
        """A template may have other tokens for an earlier turn, and for a call."""
        after = self._tried([ASKED, ANSWERED, ASKED], ask=True).partition(STAND_IN)[2]
        found = [token for token, _ in self._tokens_at(after, 0)]
        earlier = [] if self.stop in found else [token for token in found[:1] if token not in self.reasoning.inside]
        return list(dict.fromkeys([self.stop, *earlier, *filter(None, [self._call_stop])]))

    def question(self, conversation: Conversation, where: str) -> str:
        return self._asked(self._placed(self._suited(conversation), is_answered=False), where)

    def answered(self, conversation: Conversation, where: str) -> list[Rendered]:
        suited = self._suited(conversation)
        whole, apart = self._rendered(suited, where)
        history = [turn | {"weight": 0} if is_trained(turn) else turn for turn in suited.turns]
        alone = (Conversation([*history[:number], suited.turns[number]], suited.tools) for number in apart)
        return [whole, *(self._rendered(part, where)[0] for part in alone)]

    def _rendered(self, suited: Conversation, where: str) -> tuple[Rendered, list[int]]:
        """Also return the turns that cannot be trained in this text."""
        reasoning, conversation = self.reasoning, self._placed(suited, is_answered=True)
        text, found = self._answered(conversation, where)
        *earlier, (last, (start, end)) = zip(
            (number for number, turn in enumerate(suited.turns) if is_trained(turn)), found, strict=True
        )
        shared = text
        if reasoning.is_added and (thought := reasoning.after_cue(reasoning.of(suited.turns[last]))):
            cue = self._cue(conversation, last, where)
            text = cue + thought + text[start:end]
            start, end = len(cue), len(text)
        spans, apart = [], []
        for number, span in earlier:
            written = shared[slice(*span)]
            has_reasoning = (
                not (reasoning.key or reasoning.is_added) or reasoning.of(suited.turns[number]).text in written
            )
            has_cue = not reasoning.is_opened or shared.startswith(self._cue(conversation, number, where))
            if has_reasoning and has_cue and written.endswith(tuple(self.stops)) and text.startswith(shared[: span[1]]):
                spans.append(span)
            else:
                apart.append(number)
        return Rendered(text, [*spans, (start, end)]), apart

    def _suited(self, conversation: Conversation) -> Conversation:
        turns = [self._escaped(turn) for turn in conversation.turns]
        return self._with_tools(Conversation(turns, self.literals.escape_within(conversation.tools)))

    def _escaped(self, turn: Turn) -> Turn:
        """Its reasoning moves to `thinking`, which a turn keeps when its calls become text."""
        literals = self._assistants_literals if turn["role"] == "assistant" else self.literals
        escaped = literals.escape_within(turn)
        if given := escaped.pop("reasoning_content", None):
            escaped["thinking"] = given
        return escaped

    @cached_property
    def _assistants_literals(self) -> Literals:
        return self.literals.without(*self.reasoning.tags)

    def _placed(self, conversation: Conversation, *, is_answered: bool) -> Conversation:
        last = len(conversation.turns) - 1 if is_answered else None
        turns = [self.reasoning.placed(turn, is_last=n == last) for n, turn in enumerate(conversation.turns)]
        return Conversation(turns, conversation.tools)

    def _find(self, text: str, conversation: Conversation, number: int, where: str) -> Span:
        start, end = super()._find(text, conversation, number, where)
        if self.reasoning.is_opened and text.startswith(cue := self._cue(conversation, number, where)):
            start = len(cue)
        if self._call_stop and "tool_calls" in conversation.turns[number]:
            found = text.find(self._call_stop, start)
            end = found if 0 <= found < end else end
        return start, end

    def _closed(self, text: str, end: int, *, is_last: bool) -> int | None:
        found = self._tokens_at(text, end)
        stopped = next((after for token, after in found if token in self.stops), None)
        return stopped or (found[0][1] if found and not is_last else None)

    @cached_property
    def _call_stop(self) -> str | None:
        """The token that ends a turn with a tool call, if that is not the usual one."""
        after = self._tried([ASKED, CALLED]).rpartition("probe_tool")
        ending = [token for token in self._added.findall(after[2])[-1:] if after[2].rstrip().endswith(token)]
        has_own = self.stop in self._tried([ASKED, ANSWERED]).partition(STAND_IN)[2]
        return ending[0] if after[1] and ending and has_own and self.stop not in after[2] else None

    @cached_property
    def _added(self) -> re.Pattern[str]:
        return any_of(token for token in self.tokenizer.get_added_vocab() if token.strip())

    def _tokens_at(self, text: str, place: int) -> list[tuple[str, int]]:
        """The added tokens that follow with only white space between, and where each ends."""
        tokens = []
        while found := self._added.match(text, len(text) - len(text[place:].lstrip())):
            tokens.append((found[0], place := found.end()))
        return tokens
