"""OpenAI's format for chat completions, whole or as a stream."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from snugfit.data.conversations import read_history
from snugfit.errors import SettingsError, listing
from snugfit.serving.inference_api import MOST_NEW_TOKENS, sampling, stops_of
from snugfit.serving.service import Listener, Service

# Any other value of these would change the answer.
_ONLY: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "top_logprobs", "logprobs")},
    **{name: [1] for name in ("n", "best_of", "repetition_penalty")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
# No value of these would.
_IDLE = {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"}
_IDLE |= {"prompt_cache_key", "prompt_cache_retention"}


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
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


async def complete(service: Service, asked: ChatRequest) -> Response:
    extra = {name: value for name, value in (asked.model_extra or {}).items() if name not in _IDLE}
    if refused := [name for name, value in extra.items() if value not in (None, [], {}, *_ONLY.get(name, ()))]:
        raise SettingsError(f"This server does not support {listing(refused)}. Leave such fields out of the request.")
    options: dict[str, Any] = {"max_new_tokens": asked.max_completion_tokens or asked.max_tokens}
    options |= sampling(asked.temperature, asked.top_p, max(asked.top_k or 0, 0) or None, asked.seed)
    loop, pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()
    listener = Listener(stops_of([asked.stop] if isinstance(asked.stop, str) else asked.stop or []))
    if asked.stream:
        listener.send = lambda text: loop.call_soon_threadsafe(pieces.put_nowait, text)
    result = service.start([_input(service, asked.messages)], options, [listener])
    result.add_done_callback(lambda _: pieces.put_nowait(None))
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": service.name}
    # A mistake shows before the first piece, while the status can still say so.
    try:
        if (first := await pieces.get()) is None:
            [found] = await result
    except asyncio.CancelledError:
        result.cancel()
        raise
    if not asked.stream:
        message = {"role": "assistant", "content": found["text"]}
        choice = {"index": 0, "message": message, "finish_reason": found["finish_reason"]}
        return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": _usage(listener)})

    async def events() -> AsyncIterator[str]:
        try:
            yield _event(head, {"role": "assistant", "content": ""})
            piece = first
            while piece is not None:
                yield _event(head, {"content": piece})
                piece = await pieces.get()
            yield _event(head, {}, (await result)[0]["finish_reason"])
            if (asked.stream_options or {}).get("include_usage"):
                yield _event(head | {"choices": [], "usage": _usage(listener)}, {})
            yield "data: [DONE]\n\n"
        finally:
            result.cancel()

    return StreamingResponse(events(), media_type="text/event-stream")


def _input(service: Service, messages: list[dict[str, Any]]) -> Any:
    return service.schema.spec.chat_input(service.schema, read_history(messages, "'messages'"))


def _usage(listener: Listener) -> dict[str, int]:
    read, written = listener.last.read, listener.last.written
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(head: dict[str, Any], delta: dict[str, str], reason: str | None = None) -> str:
    chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
    return f"data: {json.dumps(chunk | head)}\n\n"
