"""Users' text, made safe to print."""

import re


def printable(text: str) -> str:
    """Labels and column names come from files, and must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
