"""Every task, by name. Lower layers may import this module of `tasks` alone: it loads a spec only on first use."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from snugfit.errors import ModelError

if TYPE_CHECKING:
    from snugfit.tasks.spec import TaskSpec

# Of two readings with the same evidence, that of the later task is chosen.
_TASKS: dict[str, "str | TaskSpec"] = {
    "classification": "snugfit.tasks.labels.spec:ClassificationSpec",
    "multi-label": "snugfit.tasks.labels.spec:MultiLabelSpec",
    "regression": "snugfit.tasks.labels.spec:RegressionSpec",
    "tagging": "snugfit.tasks.spans.spec:TaggingSpec",
    "extractive-qa": "snugfit.tasks.spans.spec:ExtractiveQaSpec",
    "seq2seq": "snugfit.tasks.language.spec:Seq2SeqSpec",
    "chat": "snugfit.tasks.language.spec:ChatSpec",
    "causal-lm": "snugfit.tasks.language.spec:CausalLmSpec",
    "masked-lm": "snugfit.tasks.language.spec:MaskedLmSpec",
    "embedding": "snugfit.tasks.search.spec:EmbeddingSpec",
    "reranking": "snugfit.tasks.search.spec:RerankingSpec",
    "preference": "snugfit.tasks.alignment.spec:PreferenceSpec",
    "reward": "snugfit.tasks.alignment.spec:RewardSpec",
    "grpo": "snugfit.tasks.alignment.spec:GrpoSpec",
    "image-classification": "snugfit.tasks.media.spec:ImageClassificationSpec",
    "image-multi-label": "snugfit.tasks.media.spec:ImageMultiLabelSpec",
    "image-regression": "snugfit.tasks.media.spec:ImageRegressionSpec",
    "audio-classification": "snugfit.tasks.media.spec:AudioClassificationSpec",
    "speech-recognition": "snugfit.tasks.media.spec:SpeechRecognitionSpec",
    "image-chat": "snugfit.tasks.media.spec:ImageChatSpec",
}
MAXIMISE, MINIMISE = 1, -1


def task_names() -> list[str]:
    return list(_TASKS)


def spec_of(name: str) -> "TaskSpec":
    if name not in _TASKS:
        raise ModelError(
            f"This model is for the task {name!r}, and snugfit here knows only {', '.join(_TASKS)}. "
            "Upgrade snugfit, or first import the module that defines the task."
        )
    spec = _TASKS[name]
    if isinstance(spec, str):
        spec = _TASKS[name] = resolve_name(spec)()
    return spec


def all_specs() -> list["TaskSpec"]:
    return [spec_of(name) for name in _TASKS]


def register(spec: "TaskSpec") -> None:
    """Add a task from outside the package, for this process."""
    if spec.name in _TASKS:
        raise ValueError(f"There is a task {spec.name!r} already.")
    for metric, direction in spec.metrics.items():
        if metric_directions().get(metric, direction) != direction:
            raise ValueError(f"Another task has a metric {metric!r} with the opposite direction. Rename it.")
    _TASKS[spec.name] = spec


def metric_directions() -> dict[str, int]:
    """A name has one direction in all tasks, so that runs and sweeps need to store only the name."""
    return {"loss": MINIMISE} | {name: direction for spec in all_specs() for name, direction in spec.metrics.items()}


def direction_of(metric: str | None) -> int:
    """The user's own function is maximised."""
    return metric_directions().get(str(metric), MAXIMISE)
