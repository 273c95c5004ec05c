"""Every benchmark: what it measures and what it needs."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

TWEETS = "tweeteval-emotion"


@dataclass(frozen=True)
class Benchmark:
    """`data` names sets of `benchmarks.data.sources`. A benchmark sees no GPU unless it `uses_gpu`."""

    module: str
    measures: str
    data: tuple[str, ...] = ()
    memory_gib: int | None = None
    uses_gpu: bool = False
    one_thread: bool = False

    def load(self) -> ModuleType:
        return import_module(self.module)

    def needs(self) -> str:
        needs = list(self.data) or ["no data"]
        if self.memory_gib:
            needs.append(f"{self.memory_gib} GiB of memory")
        if self.uses_gpu:
            needs.append("a CUDA device")
        return ", ".join(needs)

    def environment(self) -> dict[str, str]:
        variables = {}
        if not self.uses_gpu:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if self.one_thread:
            variables["OMP_NUM_THREADS"] = "1"
        return variables


BENCHMARKS = {
    "cpu": Benchmark("benchmarks.cpu", "Classifiers' speed and memory, beside Trainer", (TWEETS,), memory_gib=12),
    "limit": Benchmark("benchmarks.limit", "Share of the CPU's peak matmul rate", (TWEETS, "squad", "chat")),
    "release": Benchmark(
        "benchmarks.release", "Training speed and memory, beside an earlier commit", (TWEETS, "squad", "chat")
    ),
    "wait": Benchmark("benchmarks.wait", "Time from the command to the test score", (TWEETS,), memory_gib=6),
    "memory": Benchmark("benchmarks.memory", "Planned and measured peak memory", (TWEETS,)),
    "language": Benchmark(
        "benchmarks.language", "T5's and GPT-2's speed, beside Trainer, TRL, generate", ("squad", "chat"), memory_gib=7
    ),
    "language-scores": Benchmark(
        "benchmarks.language_scores",
        "Scores and memory of generative models",
        ("squad", "chat", "dialogsum"),
        memory_gib=6,
        one_thread=True,
    ),
    "generation": Benchmark(
        "benchmarks.generation",
        "A chat model's generation speed beside generate; stopping beside TRL; QLoRA",
        ("chat",),
        memory_gib=4,
        one_thread=True,
    ),
    "media": Benchmark(
        "benchmarks.media",
        "Images and audio: scores, and speed beside Trainer's examples",
        (),
        memory_gib=10,
        one_thread=True,
    ),
    "alignment": Benchmark(
        "benchmarks.alignment",
        "DPO's and GRPO's speed beside TRL, and their scores",
        ("pandalm", "politeness-pairs"),
        memory_gib=10,
        one_thread=True,
    ),
    "compat": Benchmark(
        "benchmarks.compat", "Trainer scripts' speed, beside snugfit.train", (TWEETS, "squad", "mrpc", "wnut17", "chat")
    ),
    "sft": Benchmark("benchmarks.sft", "An SFTTrainer script's speed and memory, beside TRL", ("chat",), memory_gib=6),
    "real-data": Benchmark("benchmarks.real_data", "Scores for question answering and NER", ("squad", "wnut17")),
    "scale": Benchmark("benchmarks.scale", "Time and memory to prepare up to 2,000,000 rows"),
    "label-errors": Benchmark("benchmarks.label_errors", "Flipped labels found, and calibration error", (TWEETS,)),
    "few-shot": Benchmark("benchmarks.few_shot", "8 rows a class, beside SetFit", ("banking77",), one_thread=True),
    "distillation": Benchmark(
        "benchmarks.distillation", "A student beside its teacher", ("banking77",), one_thread=True
    ),
    "scope": Benchmark(
        "benchmarks.scope", "Finding texts of unseen intents, by AUROC", ("banking77",), one_thread=True
    ),
    "embedding": Benchmark(
        "benchmarks.embedding",
        "Embedding models' scores, speed and memory, beside sentence-transformers",
        ("scifact", "mrpc"),
        memory_gib=6,
        one_thread=True,
    ),
    "export": Benchmark("benchmarks.export", "Exports' speed, size and agreement", (TWEETS, "dialogsum", "chat")),
    "start": Benchmark("benchmarks.start", "Time to a first prediction, or to a refusal", one_thread=True),
    "serving": Benchmark("benchmarks.serving", "The server's throughput and memory", (TWEETS,)),
    "scaling": Benchmark(
        "benchmarks.scaling", "Two processes against one; a model for 8 to 512 devices", (TWEETS,), one_thread=True
    ),
    "sharding": Benchmark(
        "benchmarks.sharding",
        "FSDP's speed beside Trainer's; planned and measured peaks",
        (TWEETS, "chat"),
        memory_gib=14,
        one_thread=True,
    ),
    "defaults": Benchmark(
        "benchmarks.defaults",
        "The defaults' scores, beside Trainer's",
        (TWEETS, "banking77", "mrpc", "stsb", "goemotions", "wnut17"),
        one_thread=True,
    ),
    "recipes": Benchmark(
        "benchmarks.recipes", "Ablations of the default hyperparameters", (TWEETS, "banking77", "stsb", "wnut17")
    ),
    "gpu": Benchmark("benchmarks.gpu", "Every GPU check, and speed and memory beside Trainer", uses_gpu=True),
}
