"""Tags on words: IOB1, IOB2, BIOES and its spellings, and tags with no prefix."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

Entity = tuple[int, int, str]
"""Where it starts, where it ends, and its type."""
OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIMELSUW])[-_](\S.*)|([bimelsu])-(\S.*)")
_PREFIXES = dict(zip("BIMELSUW", "BIIEESSS", strict=True))


def is_tag(text: str) -> bool:
    """Whether it is O, or has a prefix."""
    return text in ("O", "o", "B", "I") or bool(_PREFIXED.fullmatch(text))


def are_tags(cells: Sequence[str]) -> bool:
    """Nearly all. Classes such as L_1 and L_2 are not: tags have an O, or both beginnings and insides."""
    prefixes = {_parts(cell, "prefixed")[0] for cell in set(cells) if is_tag(cell)}
    is_shown = OUTSIDE in prefixes or ("B" in prefixes and bool(prefixes & {"I", "E"}))
    return is_shown and sum(map(is_tag, cells)) >= 0.9 * len(cells)


def scheme_of(tags: Sequence[str]) -> str:
    """`prefixed`; `plain`, where equal neighbours make one entity; or `words`, as for parts of speech."""
    inside = [tag for tag in tags if tag not in ("O", "o")]
    if sum(map(is_tag, inside)) >= 0.5 * len(inside):
        return "prefixed"
    return "plain" if len(inside) < len(tags) else "words"


@lru_cache(maxsize=4096)
def _parts(tag: str, scheme: str) -> tuple[str, str]:
    if scheme == "words":
        return "S", tag
    if tag in ("O", "o"):
        return OUTSIDE, ""
    if match := _PREFIXED.fullmatch(tag):
        return _PREFIXES[(match[1] or match[3]).upper()], match[2] or match[4]
    return (tag, "entity") if tag in ("B", "I") else ("I", tag)


def entities_in(tags: Iterable[str], scheme: str = "prefixed") -> list[Entity]:
    """Counted in words. As in conlleval, an I tag that continues nothing starts an entity, which also reads IOB1."""
    entities: list[Entity] = []
    open_type = None
    for place, tag in enumerate(tags):
        prefix, kind = _parts(tag, scheme)
        if prefix in "IE" and kind == open_type:
            entities[-1] = (entities[-1][0], place + 1, kind)
        elif prefix != OUTSIDE:
            entities.append((place, place + 1, kind))
        open_type = kind if prefix in "BI" else None
    return entities


def labels_for(types: Iterable[str]) -> tuple[str, ...]:
    """A model's outputs: always IOB2."""
    return (OUTSIDE, *(f"{prefix}-{kind}" for kind in types for prefix in "BI"))


def types_of(labels: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(kind for label in labels if (kind := _parts(label, "prefixed")[1])))
