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
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
# For a generative model: what it is given, in the order in which it reads them, and what it should write.
REQUEST_NAMES = ("prompt", "instruction", "question", "query", "problem")
SOURCE_NAMES = (
    *(*REQUEST_NAMES, "source", "source_text", "src", "input", "input_text", "context", "dialogue", "article"),
    *("document", "text"),
)
TARGET_NAMES = (
    *("completion", "output", "response", "answer", "answers", "target", "target_text", "tgt", "output_text"),
    *("summary", "highlights", "translation", "reference", "references", "solution"),
)
WORD_NAMES = ("tokens", "words", "token", "word")
TAG_NAMES = (
    "ner_tags",
    "ner",
    "tags",
    "spans",
    "entities",
    "labels",
    "label",
    "tag",
    "word_labels",
    "upos",
    "pos_tags",
)
QUESTION_NAMES = ("question", "query")
PASSAGE_NAMES = ("context", "passage", "paragraph", "document", "article", "text")
ANSWER_NAMES = ("answers", "answer", "answer_text", "answers.text")
ANSWER_START_NAMES = ("answer_start", "answer_starts", "answers.answer_start", "start")
KNOWN_NAMES = frozenset((*TEXT_NAMES, *LABEL_NAMES, "tokens", "token", "ner_tags", "spans", "context"))
"""In the first row, these show that it is a header."""


def is_identifier(column: str) -> bool:
    return bool(re.search(r"(^|[^a-z])(id|idx|index|uuid|url|unnamed)($|[^a-z])", column.lower()))
