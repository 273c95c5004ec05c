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
USUAL_NAMES = frozenset(
    (*KNOWN_NAMES, *CONVERSATION_NAMES, *SOURCE_NAMES, *TARGET_NAMES, *WORD_NAMES, *TAG_NAMES, *PASSAGE_NAMES)
) | {*ANSWER_NAMES, *ANSWER_START_NAMES}
_COUNTED = "page|row|line|doc|document|item|serial|case|record|ref|order|ticket|user|post|tweet|product|sentence"


def is_identifier(column: str) -> bool:
    return _has_word(column, rf"id|idx|index|[gu]?uid|[pq]id|url|hash|unnamed|({_COUNTED})[_ ]?(id|no|nr|num|number)")


def is_bookkeeping(column: str) -> bool:
    """Who labelled a row, when, and for which split."""
    if re.fullmatch(
        r"(?i)((annotator|annotated|labell?er|rater|coder|worker|reviewer)s?[_ ]?(name)?|split|fold)", column
    ):
        return True
    return _has_word(column, r"\w+ed[_ ](by|at|on)|timestamp|lead_time")


def is_provenance(column: str) -> bool:
    """Where a row comes from. This is the label only if nothing else can be."""
    names = "author|user|user_?name|source|origin|dataset|batch|version|lang|language|date|time|year|created|updated"
    return bool(re.fullmatch(names, column.lower()))


def _has_word(column: str, pattern: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column).lower()
    return bool(re.search(rf"(^|[^a-z])({pattern})($|[^a-z])", words))
