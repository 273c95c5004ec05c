"""A message that names the command's flags, reworded to name Python's keywords."""

import re
from dataclasses import fields

from snugfit.config import values
from snugfit.config.settings import Execution, Generation, Recipe

_SETTINGS = {setting.name: setting.metadata for kind in (Recipe, Execution, Generation) for setting in fields(kind)}
_SWITCHES = {name for name, setting in _SETTINGS.items() if not setting["metavar"]}
_SWITCHES |= {"resume", "overwrite", "quiet", "estimate", "generate", "int8", "public"}
_NUMBERS = {"trials", "seeds", "folds", "min_precision", "min_score"}
_KEYWORDS = {*_SETTINGS, *_SWITCHES, *_NUMBERS, "data", "eval", "test", "out", "config", "resume_from", "search"}
_KEYWORDS |= {"unknown_labels", "slice_by", "dimensions", "gguf"}
# These take any word, so they cannot tell a value from the rest of the sentence.
_OPEN = (
    values.name,
    values.model,
    values.text,
    values.names,
    values.column,
    values.columns,
    values.label_names,
    values.rewards,
)
_PROSE = {"again", "alone", "and", "instead", "once", "or", "out", "too", "twice"}

_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")(?!\w)"""
_COMMAND = r"`[^`\n]*`|: snugfit \w+ .*"
_END = r"(?=[,;:.)]*(?:\s|$))"
_FLAG = rf"(?<![^\s(])--(?P<name>[a-z][a-z0-9-]*){_END}(?: (?P<word>{_QUOTED}|[\w/~.][^\s]*?{_END}))?"
_PARTS = re.compile(f"{_QUOTED}|{_COMMAND}|{_FLAG}")


def with_keywords(message: str) -> str:
    """`--task chat` becomes `task="chat"`. Text in quotes is the user's, and stays as it is, as do whole commands."""
    pieces, end = list[str](), 0
    given: list[str] = []
    for match in _PARTS.finditer(message):
        name, word = (match["name"] or "").replace("-", "_"), match["word"]
        before, rest = message[end : match.start()], f" {word}" if word else ""
        end = match.end()
        if name.removeprefix("no_") in _SWITCHES:
            text, given = f"{name.removeprefix('no_')}={not name.startswith('no_')}{rest}", []
        elif name not in _KEYWORDS:
            text, given = match[0], []
        elif not (value := word and _literal(name, word, message[end:])):
            text, given = f"{name}={rest}", []
        elif given and before == " " and pieces[-1].startswith(f"{name}="):  # A repeated flag is a list.
            pieces[-1] = f"{name}=[{', '.join(given := [*given, value])}]"
            continue
        else:
            text, given = f"{name}={value}", [value]
        follows_keyword = before == " " and pieces and "=" in pieces[-1] and not pieces[-1].endswith((" and", " or"))
        pieces += [", " if follows_keyword and "=" in text else before, text]
    return "".join(pieces) + message[end:]


def _literal(name: str, word: str, after: str) -> str | None:
    """The word after a flag, as Python writes it. None if it is no value, but goes on with the sentence."""
    if word[0] in "'\"" or re.fullmatch(r"[A-Z]+|\d+(\.\d+)?(e-?\d+)?", word):
        return word
    own = _SETTINGS[name].get("parse", values.name) if name in _SETTINGS else values.name
    parse = values.share if name in _NUMBERS else own
    if parse in _OPEN:
        is_last = not re.match(r" \w", after) and word not in _PROSE
        return f'"{word}"' if is_last or not word.isalpha() else None
    try:
        parse(word)
    except ValueError:
        return None
    return f'"{word}"'
