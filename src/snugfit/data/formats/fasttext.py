"""fastText's lines: a text, with labels such as `__label__spam` in it."""

import re
from collections.abc import Iterator

from snugfit.data.formats.text_file import TextFile
from snugfit.data.table import Row, Table

_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")


def read_fasttext(file: TextFile) -> Table | None:
    """None if it is no such file."""
    lines = [line for line in file.first_lines if line.strip()]
    marked = sum(bool(_LABEL.search(line)) for line in lines)
    if marked <= len(lines) / 2 or (
        file.file.suffixes & {".csv", ".tsv"} and not re.match(r"__label__[^\s,]+ ", lines[0])
    ):
        return None

    def scan() -> Iterator[Row]:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                labels, text = _LABEL.findall(line), _LABEL.sub("", line).strip().removeprefix(", ")
                yield number, {"text": text, "label": labels if len(labels) > 1 else "".join(labels)}

    return Table(file.name, ("text", "label"), scan, unit="line")
