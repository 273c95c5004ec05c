"""OpenAI's embeddings route, and the rerank route that Cohere, Jina and vLLM share."""

import base64
from typing import Any, Literal

import numpy as np
from fastapi.responses import JSONResponse, Response
from pydantic import AliasChoices, BaseModel, Field

from snugfit.serving.batcher import MOST_AT_ONCE
from snugfit.serving.inference_api import TooLarge
from snugfit.serving.service import Service, Use


class EmbeddingRequest(BaseModel):
    input: str | list[str] = Field(min_length=1, description="A text, or a list of texts. Token ids are not taken.")
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
    input_type: Literal["query", "document", "passage"] = "document"


class RerankRequest(BaseModel):
    query: str
    documents: list[str | dict[Literal["text"], str]] = Field(
        min_length=1, validation_alias=AliasChoices("documents", "texts")
    )
    model: str | None = None
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False


async def embed(service: Service, asked: EmbeddingRequest) -> Response:
    texts = [asked.input] if isinstance(asked.input, str) else asked.input
    found = await _run(service, texts, ("embedding", asked.input_type == "query", asked.dimensions))
    data = [
        {"object": "embedding", "index": place, "embedding": _encoded(one["embedding"], asked.encoding_format)}
        for place, one in enumerate(found)
    ]
    return _response(service, found, {"object": "list", "data": data})


async def rerank(service: Service, asked: RerankRequest) -> Response:
    texts = [one if isinstance(one, str) else one.get("text", "") for one in asked.documents]
    found = await _run(service, [(asked.query, text) for text in texts], ("ranking",))
    results = [
        {"index": place, "relevance_score": found[place]["score"]}
        | ({"document": {"text": texts[place]}} if asked.return_documents else {})
        for place in sorted(range(len(texts)), key=lambda place: -found[place]["score"])[: asked.top_n]
    ]
    return _response(service, found, {"results": results})


async def _run(service: Service, inputs: list[Any], use: Use) -> list[dict[str, Any]]:
    if len(inputs) > MOST_AT_ONCE:
        raise TooLarge(f"A request may have up to {MOST_AT_ONCE} texts, not {len(inputs):,}. Send several requests.")
    return await service.start(inputs, use=use)


def _encoded(vector: list[float], form: str | None) -> list[float] | str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode() if form == "base64" else vector


def _response(service: Service, found: list[dict[str, Any]], body: dict[str, Any]) -> Response:
    tokens, truncated = sum(one["tokens"] for one in found), sum(one.get("truncated", False) for one in found)
    body |= {"model": service.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return JSONResponse(body, headers={"X-Truncated-Inputs": str(truncated)} if truncated else None)
