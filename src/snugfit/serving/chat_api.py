"""OpenAI's format for chat completions, whole or as a stream."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, Literal

from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from snugfit.data.conversations import read_history, read_tools
from snugfit.errors import DataError, SettingsError, listing
from snugfit.serving.choices import Choice
from snugfit.serving.inference_api import MOST_NEW_TOKENS, sampling, stops_of
from snugfit.serving.service import Listener, Service
from snugfit.tasks.language.generator import Extras

# Any other value of these would change the answer.
_ONLY: dict[str, list[Any]] = {
    "min_p": [0],
    "best_of": [1],
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
# No value of these would.
_IDLE = {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"}
_IDLE |= {"prompt_cache_key", "prompt_cache_retention"}
Piece = tuple[Choice, str, int] | None
"""A choice's new text and its tokens so far, or the end of all."""


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")
    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1, le=MOST_NEW_TOKENS)
    max_completion_tokens: int | None = Field(None, ge=1, le=MOST_NEW_TOKENS)
    temperature: float | None = Field(None, ge=0, le=2, description="If it is left out, decoding is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 mean all.")
    seed: int | None = None
    stop: str | list[str] | None = Field(None, max_length=200)
    n: int | None = Field(None, ge=1, le=128)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[dict[str, Any]] | None = None
    reasoning_format: Literal["none", "deepseek", "deepseek-legacy"] | None = Field(
        None, description="As in llama.cpp. With deepseek, reasoning is in reasoning_content alone, not in content too."
    )
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


async def complete(service: Service, asked: ChatRequest) -> Response:
    extra = {name: value for name, value in (asked.model_extra or {}).items() if name not in _IDLE}
    if refused := [name for name, value in extra.items() if value not in (None, [], {}, *_ONLY.get(name, ()))]:
        raise SettingsError(f"This server does not support {listing(refused)}. Leave such fields out of the request.")
    options: dict[str, Any] = {"max_new_tokens": asked.max_completion_tokens or asked.max_tokens}
    options |= sampling(asked.temperature, asked.top_p, max(asked.top_k or 0, 0) or None, asked.seed)
    spec = service.schema.spec
    given = spec.chat_input(service.schema, read_history(asked.messages, "'messages'", spec.medium == "images"))
    tools = read_tools(asked.tools, "'tools'") if extra.get("tool_choice") != "none" else []
    choices = _choices(service, asked, tools, is_conversation=isinstance(given, list))
    loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece]()

    def send(choice: Choice, text: str) -> None:
        loop.call_soon_threadsafe(pieces.put_nowait, (choice, text, len(choice.listener.logprobs)))

    for choice in choices if asked.stream else ():
        choice.listener.send = partial(send, choice)
    listeners, use = [choice.listener for choice in choices], ("with_extras", _extras(asked, tools))
    result = service.start([given] * len(choices), options, listeners, use=use)
    result.add_done_callback(lambda _: pieces.put_nowait(None))
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": service.name}
    # A mistake shows before the first piece, while the status can still say so.
    try:
        if (first := await pieces.get()) is None:
            await result
    except asyncio.CancelledError:
        result.cancel()
        raise
    if not asked.stream:
        whole = [choice.whole(found) for choice, found in zip(choices, await result, strict=True)]
        return JSONResponse(head | {"object": "chat.completion", "choices": whole, "usage": _usage(listeners)})

    with_usage = bool((asked.stream_options or {}).get("include_usage"))
    return StreamingResponse(_events(head, choices, first, pieces, result, with_usage), media_type="text/event-stream")


async def _events(
    head: dict[str, Any], choices: list[Choice], piece: Piece, pieces: asyncio.Queue[Piece],
    result: "asyncio.Future[list[Any]]", with_usage: bool,
) -> AsyncIterator[str]:  # fmt: skip
    try:
        for choice in choices:
            yield _event(head, choice.opening())
        while piece is not None:
            if chunk := piece[0].grown(*piece[1:]):
                yield _event(head, chunk)
            piece = await pieces.get()
        for choice, found in zip(choices, await result, strict=True):
            for chunk in choice.closing(found):
                yield _event(head, chunk)
        if with_usage:
            yield _event(head | {"choices": [], "usage": _usage([choice.listener for choice in choices])}, {})
        yield "data: [DONE]\n\n"
    finally:
        result.cancel()


def _choices(service: Service, asked: ChatRequest, tools: list[Any], is_conversation: bool) -> list[Choice]:
    names = [tool["function"].get("name") if isinstance(tool["function"], dict) else None for tool in tools]
    if not all(name and isinstance(name, str) for name in names):
        raise DataError("Each of 'tools' must have a function with a name.")
    form = service.reply_format(bool(tools)) if is_conversation else None
    if tools and not (form and form.around_call):
        why = "its chat template does not write a call as one JSON object" if form else "it is not a chat model"
        raise SettingsError(f"This model cannot be served with 'tools': {why}. Leave them out of the request.")
    stops = stops_of([asked.stop] if isinstance(asked.stop, str) else asked.stop or [])
    reasoning = asked.reasoning_format or ("deepseek" if tools else "deepseek-legacy")
    return [
        Choice(index, Listener(stops), form, [*map(str, names)], reasoning, bool(asked.logprobs))
        for index in range(asked.n or 1)
    ]


def _extras(asked: ChatRequest, tools: list[Any]) -> Extras:
    if asked.top_logprobs and not asked.logprobs:
        raise SettingsError("'top_logprobs' needs 'logprobs'. Set that to true.")
    repetition = None if asked.repetition_penalty == 1 else asked.repetition_penalty
    top = (asked.top_logprobs or 0) if asked.logprobs else None
    return Extras(asked.frequency_penalty or 0.0, asked.presence_penalty or 0.0, repetition, top, json.dumps(tools))


def _usage(listeners: list[Listener]) -> dict[str, int]:
    read, written = listeners[0].last.read, sum(listener.last.written for listener in listeners)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(head: dict[str, Any], choice: dict[str, Any]) -> str:
    return f"data: {json.dumps({'object': 'chat.completion.chunk', 'choices': [choice]} | head)}\n\n"
