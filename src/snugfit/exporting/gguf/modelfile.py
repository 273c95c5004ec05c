"""Ollama's Modelfile. Its template is in Go's language, and is made from what the chat template renders."""

import json
import logging
import re

from jinja2 import TemplateError

from snugfit.exporting.gguf.vocabulary import GgufVocabulary

log = logging.getLogger(__name__)
NAME = "Modelfile"
_MARK = "\ue000"


def text(file: str, vocabulary: GgufVocabulary, stops: list[int]) -> str:
    template = _template(vocabulary) if vocabulary.template else "{{ .Prompt }}"
    words = [word for word in vocabulary.tokenizer.convert_ids_to_tokens(stops) if re.fullmatch(r'[^"\s]+', word)]
    lines = [f"FROM ./{file}", *([f'TEMPLATE """{template}"""'] if template else [])]
    lines += [f'PARAMETER stop "{word}"' for word in words]
    # As in `snugfit predict`. Ollama would sample, and penalise the repeats that a trained format may need.
    return "\n".join([*lines, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1", ""])


def _template(vocabulary: GgufVocabulary) -> str | None:
    """None if turns are not written one after another, each the same way."""

    def between(*roles: str) -> list[str]:
        rendered = vocabulary.rendered(*((role, _MARK) for role in roles))
        return rendered.removeprefix(vocabulary.tokenizer.bos_token if vocabulary.adds_start else "").split(_MARK)

    first, longer = between("user"), between("user", "assistant", "user", "assistant", "user")
    if len(first) != 2 or longer != [first[0], *longer[1:3] * 2, first[1]]:
        log.warning("The chat template has no form in a Modelfile, so Ollama will choose one. Check its prompts.")
        return None
    opening, after_user, after_answer, asking = map(_literal, (first[0], *longer[1:3], first[1]))
    try:
        with_system = between("system", "user")
    except TemplateError:  # It takes no system message.
        with_system = []
    if len(with_system) == 3:
        before, after = map(_literal, with_system[:2])
        opening = f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}"
    return (
        opening + '{{ range $i, $m := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        "{{ if eq (len (slice $.Messages $i)) 1 }}" + asking + "{{ else }}" + after_user + "{{ end }}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_answer + "{{ end }}{{ end }}"
    )  # fmt: skip


def _literal(words: str) -> str:
    """As a Go string, so that nothing in it acts as a template or ends the Modelfile's quotes."""
    escaped = json.dumps(words, ensure_ascii=False)[1:-1].replace('\\"', "\\u0022")
    return f'{{{{ "{escaped}" }}}}' if words else ""
