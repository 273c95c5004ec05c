"""Users' text, made safe to print."""

import re


def printable(text: str) -> str:
    """Labels and column names come from files, and must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]", lambda match: repr(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Nor may a line break in them make a line that looks like snugfit's."""
    return printable(text).replace("\n", "\\n")
