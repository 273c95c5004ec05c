"""A student beside its teacher."""

from typing import Any

from snugfit.config.values import show_size
from snugfit.reporting.stored import SPLIT_NAMES, show_score
from snugfit.tasks.registry import direction_of


def against_teacher(found: dict[str, Any], scores: dict[str, dict[str, float]], metric: str) -> str:
    """`found` has the `teacher` and the `student` of details.json. `scores` are the student's."""
    teacher, student = found["teacher"], found["student"]
    text = (
        f"The student predicts {student['rows_a_second'] / teacher['rows_a_second']:.1f} times as fast as its teacher "
        f"({student['rows_a_second']:,.0f} rows a second against {teacher['rows_a_second']:,.0f}), and takes "
        f"{show_size(student['bytes'])} against {show_size(teacher['bytes'])}."
    )
    if split := next((name for name in SPLIT_NAMES if name in scores and name in teacher["scores"]), None):
        metric = metric if metric in teacher["scores"][split] else next(iter(teacher["scores"][split]))
        own, taught = scores[split][metric], teacher["scores"][split][metric]
        text += f" Its {SPLIT_NAMES[split]} {metric} is {show_score(own)} against {show_score(taught)}"
        text += f", so it keeps {own / taught:.1%} of the score." if direction_of(metric) > 0 and taught > 0 else "."
    return text
