"""What tells texts apart."""

import unicodedata
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from snugfit.data.store import Array


def normalised(text: str) -> str:
    return " ".join((text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold().split())


def hashes(texts: Sequence[str]) -> Array:
    return np.frombuffer(b"".join([blake2b(text.encode(), digest_size=8).digest() for text in texts]), np.int64)
