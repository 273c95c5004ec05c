"""The routes, and what guards them."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from snugfit.data.checks import limits
from snugfit.data.schema.prompts import columns_in
from snugfit.errors import BudgetError, UserError
from snugfit.runs.record import library_versions
from snugfit.serving import chat_api, inference_api, search_api, uploads
from snugfit.serving.batcher import Busy
from snugfit.serving.inference_api import TooLarge
from snugfit.serving.page import page_for
from snugfit.serving.service import Service
from snugfit.tasks.language.problem import ContextTooLong

MOST_BYTES = 2**20
Body = TypeVar("Body")
Fields = TypeVar("Fields", bound=BaseModel)
Answer = TypeVar("Answer")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_STATUS: dict[type[Exception], int] = {Busy: 429, TooLarge: 413, BudgetError: 413, ContextTooLong: 400, UserError: 422}


def make_app(service: Service, api_key: str | None, loopback: str | None) -> FastAPI:
    """`loopback` is the address that it listens on, if only this machine can reach that."""
    # FastAPI's own pages for the API load their scripts from the network.
    app = FastAPI(title="snugfit", version=library_versions()["snugfit"], docs_url=None, redoc_url=None)
    guarded: dict[str, Any] = {"dependencies": [Depends(_watchdog(api_key, loopback))]}
    schema = service.schema
    most = uploads.MOST_BYTES if schema.spec.medium else MOST_BYTES
    page, page_headers = page_for(schema.spec)
    for kind in (*_STATUS, HTTPException, ValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)

    @app.get("/", include_in_schema=False)
    async def try_it() -> Response:
        return HTMLResponse(page, headers=page_headers)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "task": schema.task, "waiting": service.batcher.waiting}

    @app.get("/v1/models", **guarded)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(service.name)]}

    @app.get("/v1/models/{name:path}", **guarded)
    async def model(name: str) -> dict[str, Any]:
        if name != service.name:
            raise HTTPException(404, f"The only model here is {service.name!r}.")
        takes_messages = schema.spec.takes_conversations and not schema.prompt
        is_one = schema.spec.reads_words or takes_messages
        inputs = columns_in(schema.prompt) if schema.prompt else () if is_one else schema.text_columns
        usual = {"id": service.name, "object": "model", "created": 0, "owned_by": "snugfit"}
        own = {"task": schema.task, "inputs": inputs or ["text"], "takes_messages": takes_messages}
        return usual | own | {"mask_token": service.mask_token}

    @app.post("/", include_in_schema=False, **guarded)
    @app.post("/predict", openapi_extra=_described(inference_api.Prediction), **guarded)
    async def predict(request: Request) -> Response:
        parse = uploads.as_prediction if schema.spec.medium else _json(inference_api.Prediction)
        return await _answer(request, parse, partial(inference_api.predict, service), most)

    @app.post("/v1/chat/completions", openapi_extra=_described(chat_api.ChatRequest), **guarded)
    async def chat(request: Request) -> Response:
        return await _answer(request, _json(chat_api.ChatRequest), partial(chat_api.complete, service), most)

    _add_further_routes(app, service, guarded)
    return app


def _add_further_routes(app: FastAPI, service: Service, guarded: dict[str, Any]) -> None:
    @app.post("/v1/audio/transcriptions", **guarded)
    async def transcriptions(request: Request) -> Response:
        return await _answer(request, bytes, partial(uploads.transcribe, service, request.headers), uploads.MOST_BYTES)

    @app.post("/v1/embeddings", openapi_extra=_described(search_api.EmbeddingRequest), **guarded)
    async def embeddings(request: Request) -> Response:
        return await _answer(request, _json(search_api.EmbeddingRequest), partial(search_api.embed, service))

    @app.post("/v1/rerank", include_in_schema=False, **guarded)
    @app.post("/rerank", openapi_extra=_described(search_api.RerankRequest), **guarded)
    async def rerank(request: Request) -> Response:
        return await _answer(request, _json(search_api.RerankRequest), partial(search_api.rerank, service))


def _watchdog(api_key: str | None, loopback: str | None) -> Callable[..., Awaitable[None]]:
    bearer = Depends(HTTPBearer(auto_error=False))

    async def watchdog(request: Request, given: HTTPAuthorizationCredentials | None = bearer) -> None:
        if api_key and not secrets.compare_digest((given.credentials if given else "").encode(), api_key.encode()):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        # Otherwise any web page could reach the model, by pointing a name of its own at this machine.
        if loopback and not api_key and request.url.hostname not in (*_LOOPBACK, loopback):
            raise HTTPException(403, "This server answers only to localhost. Behind a proxy, give it an API key.")

    return watchdog


async def _answer(
    request: Request, parse: Callable[[bytes], Body], work: Callable[[Body], Awaitable[Answer]], most: int = MOST_BYTES
) -> Answer:
    """The work is cancelled if the client leaves first, or the server's time to stop runs out."""
    tasks: list[asyncio.Future[Any]] = []
    try:
        tasks.append(asyncio.ensure_future(work(parse(await _body(request, most)))))
        tasks.append(asyncio.ensure_future(request.receive()))  # After the body, only a disconnection comes.
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise ClientDisconnect
        return tasks[0].result()
    except asyncio.CancelledError:
        raise HTTPException(503, "The server is stopping.") from None
    finally:
        for task in tasks:
            task.cancel()


async def _body(request: Request, most: int) -> bytes:
    """It is read no further than the limit."""
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        if len(raw) > most:
            raise TooLarge(f"The body is larger than the limit of {most:,} bytes. Send less at a time.")
    return bytes(raw)


def _json(kind: type[Fields]) -> Callable[[bytes], Fields]:
    """A body is read as JSON whatever type it claims."""

    def parse(raw: bytes) -> Fields:
        body = kind.model_validate_json(raw)
        if limits.is_too_deep(dict(body)):
            raise limits.too_deep("The body")
        return body

    return parse


def _described(kind: type[BaseModel]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": kind.model_json_schema()}}}}


async def _refusal(request: Request, error: Exception) -> Response:
    status, message, headers = (
        next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 400),
        str(error),
        {},
    )
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, ValidationError):
        faults = error.errors()[:3]
        status = 400 if faults[0]["type"] == "json_invalid" else 422
        message = "; ".join(f"{'.'.join(map(str, fault['loc'])) or 'The body'}: {fault['msg']}" for fault in faults)
    headers |= {"Retry-After": "1"} if status == 429 else {}
    code = {"code": "context_length_exceeded"} if isinstance(error, ContextTooLong) else {}
    if request.url.path.startswith("/v1/"):
        return JSONResponse({"error": {"message": message, "type": "invalid_request_error", **code}}, status, headers)
    return JSONResponse({"error": message, **code}, status, headers)
