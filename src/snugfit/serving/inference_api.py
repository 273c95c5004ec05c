"""Hugging Face's format for inference: `{"inputs": ..., "parameters": ...}`, and each task's answer."""

from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, ConfigDict, Field

from snugfit.data.conversations import holds_turns, read_history
from snugfit.data.schema import Schema
from snugfit.errors import DataError, SettingsError, listing
from snugfit.serving.batcher import MOST_AT_ONCE
from snugfit.serving.service import Listener, Service

MOST_NEW_TOKENS = 4096
_MOST_CANDIDATES = 100


class TooLarge(DataError):
    """A request is past a limit on size."""


class Parameters(BaseModel):
    """`top_k` also counts the candidates to give. The last four are taken only with the values that hold anyway."""

    model_config = ConfigDict(extra="forbid")
    top_k: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1, le=MOST_NEW_TOKENS)
    num_beams: int | None = Field(None, ge=1, le=16)
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: list[str] = Field([], max_length=8)
    aggregation_strategy: str | None = Field(None, pattern="^(simple|first)$")
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None

    def generation(self) -> dict[str, Any]:
        samples = self.do_sample if self.do_sample is not None else bool(self.temperature)
        temperature = 1.0 if self.temperature is None else self.temperature
        drawn = sampling(temperature * samples, self.top_p, self.top_k, self.seed)
        return {"max_new_tokens": self.max_new_tokens, "beams": self.num_beams} | drawn


class Prediction(BaseModel):
    inputs: Any = Field(
        description="A text, an object with a text for each of the model's columns, an image or a clip in base64, or a "
        "list of these."
    )
    parameters: dict[str, Any] | None = Field(
        None, json_schema_extra={"properties": Parameters.model_json_schema()["properties"]}
    )
    stream: bool = False


async def predict(service: Service, asked: Prediction) -> Response:
    given, schema, spec = dict(asked.parameters or {}), service.schema, service.schema.spec
    nested = given.pop("generate_parameters", {})
    options = Parameters.model_validate(given | nested if isinstance(nested, dict) else nested)
    if asked.stream or options.return_full_text or options.details or options.decoder_input_details:
        raise SettingsError(
            "This route returns only the generated text, in one response. For streaming, use /v1/chat/completions."
        )
    taken = {*spec.parameters, *(Parameters.model_fields.keys() - {"aggregation_strategy"} if spec.generates else ())}
    if idle := [name for name, value in options if value and name not in taken]:
        raise SettingsError(
            f"A {schema.task} model does not take {listing(idle)}. Leave such parameters out of the request."
        )
    if not spec.generates and (options.top_k or 0) > _MOST_CANDIDATES and not spec.has_array_targets:
        raise SettingsError(f"'top_k' may be up to {_MOST_CANDIDATES}. Give a lower one.")
    is_one = not isinstance(asked.inputs, list) or _is_conversation(asked.inputs, schema)
    inputs = [_input(one, schema) for one in ([asked.inputs] if is_one else asked.inputs)]
    if len(inputs) > MOST_AT_ONCE:
        raise TooLarge(f"A request may have up to {MOST_AT_ONCE} inputs, not {len(inputs):,}. Send several requests.")
    if len({type(one) for one in inputs}) != 1:
        raise DataError(
            "'inputs' is empty, or mixes inputs of different kinds. Give at least one input, and all in the same form."
        )
    if spec.generates:
        found = await service.start(inputs, options.generation(), [Listener(stops_of(options.stop)) for _ in inputs])
    else:
        found = await service.start(inputs, top_k=None if spec.has_array_targets else options.top_k)
    truncated = sum(prediction.pop("truncated", False) for prediction in found)
    answers = [spec.response(prediction, schema, options.top_k) for prediction in found]
    # The Hub's format has a list even for one input, except where a model marks tokens.
    body = answers[0] if is_one and not (spec.generates or spec.has_array_targets) else answers
    return JSONResponse(body, headers={"X-Truncated-Inputs": str(truncated)} if truncated else None)


def sampling(temperature: float | None, top_p: float | None, top_k: int | None, seed: int | None) -> dict[str, Any]:
    """As fields of `Generation`. With a temperature or a `top_p` of 0, only the most likely token is left."""
    if not temperature or top_p == 0:
        return {}
    return {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed and seed % 2**53}


def stops_of(given: list[str]) -> list[str]:
    if any(len(stop) > 200 for stop in given):
        raise SettingsError("A stop string may have up to 200 characters. Give a shorter one.")
    return [stop for stop in given if stop]


def _is_conversation(given: Any, schema: Schema) -> bool:
    return "prompt" in schema.spec.settings and isinstance(given, list) and holds_turns(given[:1])


def _input(given: Any, schema: Schema) -> Any:
    if schema.spec.medium:
        return schema.spec.served_input(given)
    if isinstance(given, Mapping):
        options = (schema.text_columns, ("question", "context"), ("text", "text_pair"), ("text",))
        names = next((names for names in options if names and all(name in given for name in names)), ())
        given = [given[name] for name in names] if len(names) != 1 else given[names[0]]
    if _is_conversation(given, schema):
        return read_history(given, "'inputs'")
    if isinstance(given, str):
        return given
    if isinstance(given, list) and given and all(isinstance(text, str) for text in given):
        return tuple(given)
    columns = listing(schema.text_columns or ["text"])
    raise DataError(f"Each of 'inputs' must be a text, or an object with a text under each of {columns}.")
