"""A file that is sent as it is: as the whole body, as in Hugging Face's format, or in OpenAI's form for transcripts."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from snugfit.data.media.files import data_uri
from snugfit.errors import DataError, SettingsError, listing
from snugfit.serving.inference_api import Prediction
from snugfit.serving.service import Service
from snugfit.utils import extras

MOST_BYTES = 25 * 2**20
"""Of a request to a model for images or audio."""


def as_prediction(body: bytes) -> Prediction:
    """No image or clip starts as a JSON object does."""
    return (
        Prediction.model_validate_json(body)
        if body.lstrip()[:1] == b"{"
        else Prediction(inputs=data_uri("", body), parameters=None)
    )


async def transcribe(service: Service, headers: Headers, body: bytes) -> Response:
    if service.schema.spec.pipeline != "automatic-speech-recognition":
        raise SettingsError(f"This is a {service.schema.task} model, which does not transcribe. Use POST /predict.")
    fields = await _form(headers, body)
    if not isinstance(content := fields.pop("file", None), bytes):
        raise DataError("The form has no file. Upload the clip as the field 'file'.")
    # Any other value of these would change the answer. The model's own language is the one that it knows best.
    only: dict[str, Any] = {"response_format": ("json", "text"), "temperature": ("0", "0.0"), "stream": ("false",)}
    only["language"] = (service.predictor.language,)
    if refused := [name for name, value in fields.items() if name != "model" and value not in only.get(name, ())]:
        raise SettingsError(f"This server does not support the given {listing(refused)}. Leave such fields out.")
    [found] = await service.start([data_uri("", content)])
    return PlainTextResponse(found["text"]) if fields.get("response_format") == "text" else JSONResponse(found)


async def _form(headers: Headers, body: bytes) -> dict[str, str | bytes]:
    async def stream() -> AsyncIterator[bytes]:
        yield body

    extras.require("python_multipart", "audio", "Reading a form")
    try:
        form = await MultiPartParser(headers, stream(), max_files=1, max_fields=32).parse()  # type: ignore[arg-type]
    except (MultiPartException, KeyError, ValueError) as error:
        raise DataError(f"The body is not a form with one file ({error}). Send it as multipart/form-data.") from None
    try:
        return {name: await value.read() if isinstance(value, UploadFile) else value for name, value in form.items()}
    finally:
        await form.close()
