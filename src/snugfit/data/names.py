"""Column names that say what a column holds. An earlier label name wins, and an earlier text name comes first."""

import re

TEXT_NAMES = (
    *("text", "sentence", "sentence1", "sentence2", "premise", "hypothesis", "question", "question1", "question2"),
    *("title", "content", "body", "review", "comment", "tweet", "message", "description", "document", "utterance"),
)
LABEL_NAMES = (
    *("label", "labels", "target", "class", "category", "categories", "intent", "sentiment", "emotion", "topic"),
    *("tags", "tag", "score", "rating", "stars", "quality", "similarity", "y"),
)
CLASS_NAMES = ("label", "class", "category", "intent", "topic")


def is_identifier(column: str) -> bool:
    return bool(re.search(r"(^|[^a-z])(id|idx|index|uuid|url|unnamed)($|[^a-z])", column.lower()))
