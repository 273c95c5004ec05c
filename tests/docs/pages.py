"""The manual's pages, their code blocks, and whether a block printed what its page shows."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<reason>[^\n]+) -->\n+)?```(?P<language>sh|python)\n(?P<code>.*?)^```\n"
    r"(?:\n```(?P<form>text|json)\n(?P<shown>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
# What depends on the model's weights or on the machine: durations, sizes, other numbers, and the predicted class.
_VARYING = re.compile(
    r"(?:\d+h)?(?:\d+m)?[\d.]+[hms]\b|[\d.]+ ?[KMG]iB|[-+]?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?[KMB]?"
    r"|\b(?:account|billing|bug|delivery)\b"
)


@dataclass
class Block:
    language: str
    code: str
    reason: str | None
    form: str | None
    shown: str | None

    def commands(self):
        return [line for line in self.code.replace("\\\n", "").splitlines() if line and not line.startswith("#")]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def blocks_of(page):
    return [Block(**found.groupdict()) for found in _BLOCK.finditer(page.read_text(encoding="utf-8"))]


def missing_line(shown, printed):
    """The first shown line that was not printed, in order. Numbers may differ, and `...` stands for anything."""
    lines = iter(map(_steady, printed.splitlines()))
    for line in filter(str.strip, shown.splitlines()):
        pattern = ".*".join(re.escape(part.strip()) for part in _steady(line).split("..."))
        if pattern != ".*" and not any(re.fullmatch(pattern, candidate) for candidate in lines):
            return line
    return None


def _steady(line):
    return " ".join(_VARYING.sub("#", line).split())


def same_fields(shown, printed):
    """Whether two JSON values have the same keys and types. A list may have any length."""
    if isinstance(shown, dict) and isinstance(printed, dict):
        return shown.keys() == printed.keys() and all(same_fields(shown[key], printed[key]) for key in shown)
    if isinstance(shown, list) and isinstance(printed, list):
        return all(same_fields(shown[0], item) for item in printed) if shown else not printed
    return type(shown) is type(printed)


def check_output(block, printed):
    if block.form == "json":
        assert same_fields(json.loads(block.shown), json.loads(printed.splitlines()[-1])), printed
    elif block.form == "text":
        missing = missing_line(block.shown, printed)
        assert missing is None, f"The page shows:\n{missing}\nThe block printed:\n{printed}"
