"""The command line's grammar. The flags for settings come from the dataclasses in `config.settings`."""

import argparse
import re
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from snugfit import __version__
from snugfit.config.settings import Execution, Generation, Recipe, flag, help_text
from snugfit.errors import SettingsError, did_you_mean

_DATA = (
    "Data files (CSV, JSON, JSON Lines, Parquet, Excel and more), a folder with a subfolder per class, a BEIR "
    "folder, a Hugging Face dataset, or - for standard input."
)
_DATA_OR_CONFIG = f"{_DATA} Default: the config file's data."
_RUN = "A run folder, an exported model, a Hugging Face model folder or a Hub name."
_FOR_DATA = (
    *("model", "task", "text", "label", "label_names", "prompt", "header", "encoding", "sample", "split_by", "seed"),
    *("max_length", "max_target_length", "keep", "stride", "skip_bad_rows", "keep_labels", "weight"),
    *("source_language", "target_language", "special_tokens", "query_prompt", "document_prompt", "image_size"),
)


def grammar() -> tuple[argparse.ArgumentParser, Any]:
    """The parser, and that of each command."""
    parser = argparse.ArgumentParser("snugfit", description="Fine-tuning that fits and finishes.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_flags, text in (
        ("demo", _demo, "Train on the bundled example, then predict."),
        ("examples", _examples, "Write small example data files, one or more for each task."),
        ("train", _train, "Fine-tune a model on a dataset, evaluate it and save it."),
        ("check", _check, "Check a dataset: show its task, columns and labels, and any problems."),
        ("plan", _plan, "Estimate the memory and time that training would take."),
        ("evaluate", _evaluate, "Score a model on a labelled file."),
        ("predict", _predict, "Predict for a file or a text; with neither, chat with a generative model."),
        ("report", _report, "Write a run's HTML report, even during training; or compare several runs."),
        ("serve", _serve, "Serve a model over HTTP, with Hugging Face and OpenAI-compatible APIs."),
        ("export", _export, "Export a model to ONNX or CTranslate2, and check it against the original; or to GGUF."),
        (
            "sweep",
            _sweep,
            "Search for the best hyperparameters, or repeat a run over seeds and cross-validation folds.",
        ),
        ("push", _push, "Upload a model and its card to the Hugging Face Hub."),
        ("completion", _completion, "Print a tab-completion script for a shell."),
    ):
        options: Any = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
        command = commands.add_parser(name, help=text, description=text, **options)
        command.register("action", None, _Store)
        add_flags(command)
    return parser, commands.choices


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Only the options that were given."""
    parser, commands = grammar()
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        known = ["--help", *re.findall(r"--[\w-]+", commands[given.command].format_usage())]
        hint = did_you_mean(unknown[0].partition("=")[0], known)
        raise SettingsError(f"Unknown option {unknown[0]!r}.{hint} See: snugfit {given.command} --help")
    return vars(given)


def _add_settings(parser: Any, kind: type, only: Collection[str] | None = None) -> None:
    for setting in fields(kind):
        if setting.metadata["help"] and (only is None or setting.name in only):
            metavar = setting.metadata["metavar"]
            valued = {"metavar": metavar, "action": "append" if metavar in ("COL", "REWARD") else _Store}
            shape = valued if metavar else {"action": argparse.BooleanOptionalAction}
            parser.add_argument(flag(setting.name), help=help_text(setting), **shape)


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="Print the result as JSON.")


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: runs/demo.")
    _add_settings(parser, Execution, ["device", "memory"])


def _examples(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="The folder for the files. Default: the current one.")


class _Store(argparse.Action):
    """Stores a value, and tells shtab which values a shell completes as paths."""

    def __call__(self, parser: Any, options: Any, value: Any, option: str | None = None) -> None:
        setattr(options, self.dest, value)

    @property
    def complete(self) -> Any:
        if self.metavar not in ("DATA", "FILE", "RUN", "DIR"):
            raise AttributeError("complete")
        import shtab

        return shtab.DIRECTORY if self.metavar in ("RUN", "DIR") else shtab.FILE


class _Data(_Store):
    """A shell turns a pattern into several names."""

    def __call__(self, parser: Any, options: Any, names: Any, option: str | None = None) -> None:
        setattr(options, self.dest, names[0] if len(names) == 1 else list(map(Path, names)))


def _check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", nargs="*", action=_Data, help=_DATA_OR_CONFIG)
    parser.add_argument("--eval", metavar="FILE", help="Validation data: check it too, and its overlap with DATA.")
    parser.add_argument("--test", metavar="FILE", help="Test data: check it too, and its overlap with DATA.")
    parser.add_argument("--config", metavar="FILE", help="Settings in YAML, JSON or TOML. Flags override the file.")
    parser.add_argument("--strict", action="store_true", help="Exit with status 3 if there is an error or a warning.")
    _add_json(parser)
    _add_settings(parser.add_argument_group("data settings, as in train"), Recipe, _FOR_DATA)


def _add_run(
    parser: argparse.ArgumentParser,
    out: str = "The run folder. Default: runs/NAME, where NAME is the data's name.",
    without: str = "",
) -> None:
    parser.add_argument("data", metavar="DATA", nargs="*", action=_Data, help=_DATA_OR_CONFIG)
    parser.add_argument("--out", metavar="DIR", help=out)
    parser.add_argument(
        "--eval", metavar="FILE", help="Validation data, used to choose the best weights. Default: held out from DATA."
    )
    parser.add_argument(
        "--test", metavar="FILE", help="Test data, scored with the final model and never used to choose it."
    )
    parser.add_argument("--config", metavar="FILE", help="Settings in YAML, JSON or TOML. Flags override the file.")
    parser.add_argument("--quiet", action="store_true", help="Show only warnings and the result.")
    _add_json(parser)
    recipe = [setting.name for setting in fields(Recipe) if setting.name != without]
    _add_settings(parser.add_argument_group("training settings (these change the trained model)"), Recipe, recipe)
    _add_settings(
        parser.add_argument_group("hardware and run settings (these do not change the trained model)"), Execution
    )


def _train(parser: argparse.ArgumentParser) -> None:
    _add_run(parser)
    parser.add_argument(
        "--resume", action="store_true", help="Resume the run in --out from its last checkpoint, if there is a run."
    )
    parser.add_argument(
        "--resume-from", metavar="DIR", help="Resume a run from another folder, which is left unchanged."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace what snugfit wrote in --out.")


def _plan(parser: argparse.ArgumentParser) -> None:
    _add_run(parser)
    parser.add_argument(
        "--estimate", action="store_true", help="Estimate from the model's config alone, without loading its weights."
    )


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("data", metavar="DATA", nargs="+", action=_Data, help=_DATA)
    _add_json(parser)
    _add_settings(parser, Recipe, ["text", "label", "header", "encoding", "prompt", "special_tokens"])
    parser.add_argument(
        "--reward", metavar="REWARD", action="append", help="For a grpo run, its rewards again, if any is a function."
    )
    parser.add_argument("--metric", metavar="NAME", help="An extra metric: auc, kappa or FILE.py:FUNCTION.")
    parser.add_argument(
        "--unknown-labels",
        metavar="HOW",
        help="For a label that the classifier lacks: error, or wrong to score it as a mistake. Default: error.",
    )
    _add_slices(parser)
    parser.add_argument(
        "--require",
        metavar="NAME=X",
        action="append",
        help="Exit with status 3 if this score is worse than X, as in macro_f1=0.9; repeat for several.",
    )
    parser.add_argument("--generate", action="store_true", help="Also generate a chat model's answers, and score them.")
    _add_settings(parser.add_argument_group("generation"), Generation)
    _add_settings(parser, Execution, ["device", "memory", "processes"])


def _add_slices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--slice-by", metavar="COLUMN", help="Also give scores for each value of this column.")


def _predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("file", metavar="FILE", nargs="?", help=f"{_DATA} Or a .txt file, one text per line.")
    parser.add_argument(
        "--input",
        dest="inputs",
        metavar="TEXT",
        action="append",
        help="A text to predict for. Repeat it for several texts, or for the two texts of a pair.",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="Write to a .csv, .tsv, .jsonl or .parquet file, or embeddings to a .npy file. Default: print JSON Lines.",
    )
    parser.add_argument(
        "--min-precision",
        metavar="SHARE",
        help="Abstain on low-confidence rows, so that the others reach this precision (as measured on the validation "
        "data), such as 0.95.",
    )
    parser.add_argument("--min-score", metavar="SHARE", help="Abstain where the top probability is lower than this.")
    parser.add_argument("--as-query", action="store_true", help="Embed the texts as queries, not as documents.")
    parser.add_argument("--dimensions", metavar="N", help="Keep only the first N dimensions of each embedding.")
    _add_settings(parser, Recipe, ["text", "header", "encoding", "prompt", "special_tokens"])
    _add_settings(parser.add_argument_group("generation"), Generation)
    _add_settings(parser, Execution, ["device", "memory", "processes"])


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="A run folder. Others are compared with the first.")
    parser.add_argument(
        "--out", metavar="FILE", help="The HTML file to write. Default: the run's report.html, or comparison.html."
    )
    parser.add_argument("--test", metavar="FILE", help="Score every run on this file, in place of its own test data.")
    _add_slices(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("--port", metavar="N", type=int, help="The port to listen on. Default: 8000.")
    parser.add_argument(
        "--host",
        metavar="ADDRESS",
        help="The address to listen on. Default: 127.0.0.1, which only this machine can reach.",
    )
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        help="A key that clients must send as a bearer token. Default: $SNUGFIT_API_KEY, or none.",
    )
    _add_settings(parser, Recipe, ["special_tokens"])
    _add_settings(parser, Execution, ["device", "memory"])


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("--out", metavar="DIR", required=True, help="The folder for the export.")
    parser.add_argument(
        "--int8",
        action="store_true",
        help="int8 quantization: smaller and faster, but predictions may differ slightly.",
    )
    parser.add_argument(
        "--data",
        metavar="FILE",
        help="Labelled data on which to compare the export with the original. Default: the run's held-out rows.",
    )
    parser.add_argument(
        "--gguf",
        metavar="TYPE",
        nargs="?",
        const="f16",
        help="Write GGUF for llama.cpp and a Modelfile for Ollama. The type is f16 (the default), q8_0 or q4_k_m.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace the export in --out.")
    _add_json(parser)


def _sweep(parser: argparse.ArgumentParser) -> None:
    example = (
        "A hyperparameter and its range or choices, such as lr=1e-5..1e-3 or model=A,B; repeat for several. Default: "
        "learning rate, batch size, epochs and warmup."
    )
    parser.add_argument("--search", metavar="NAME=VALUES", action="append", help=example)
    parser.add_argument("--trials", metavar="N", help="Number of trials. Default: 12, or as many as --time allows.")
    parser.add_argument("--time", metavar="TIME", help="Time budget for the whole sweep, such as 2h.")
    parser.add_argument("--seeds", metavar="N", help="Repeat the best or the given settings with N random seeds.")
    parser.add_argument(
        "--folds",
        metavar="K",
        help="K-fold cross-validation: repeat the best or the given settings on K folds, and write out-of-fold "
        "predictions.",
    )
    parser.add_argument("--resume", action="store_true", help="Resume the sweep in --out, if there is one.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the sweep in --out.")
    _add_run(parser, "The sweep's folder. Default: runs/NAME-sweep, where NAME is the data's name.", without="time")


def _push(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run folder or an export.")
    parser.add_argument("repo", metavar="NAME", help="The Hub repository, such as your-name/reviews.")
    parser.add_argument("--public", action="store_true", help="Let anyone see a new repository. Default: private.")


def _completion(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "tcsh"], help="The shell to write the script for.")
