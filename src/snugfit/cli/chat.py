"""`snugfit predict` with no input: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import snugfit
from snugfit.data.schema.prompts import columns_in, fill
from snugfit.tasks.registry import spec_of
from snugfit.utils.terminal import printable


def chat(model: "snugfit.Run", options: dict[str, Any]) -> None:
    """A chat model sees the turns so far. Any other sees each input alone."""
    prompt = options.get("prompt") or model.prompt
    columns = columns_in(prompt) if prompt else [""]
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing.
        print("Type a message and press Enter. /new starts a new conversation; /quit or Ctrl-D exits.", file=sys.stderr)
    turns: list[dict[str, str]] = []
    for texts in _inputs(columns):
        if not texts:
            turns.clear()
            continue
        said = fill(prompt, dict(zip(columns, texts, strict=True)).__getitem__) if prompt else texts[0]
        turns.append({"role": "user", "content": said})
        answer = model.predict([turns if spec_of(model.task).takes_conversations else texts], **options)[0]["text"]
        turns.append({"role": "assistant", "content": answer or "..."})
        print(printable(answer), flush=True)


def _inputs(columns: list[str]) -> Iterator[tuple[str, ...]]:
    """A text for each column, or nothing for /new."""
    texts: list[str] = []
    with suppress(EOFError):
        while (line := input(f"{printable(columns[len(texts)])}> " if sys.stdin.isatty() else "").strip()) != "/quit":
            texts = [] if line == "/new" else [*texts, line] if line else texts
            if line == "/new" or len(texts) == len(columns):
                yield tuple(texts)
                texts = []
