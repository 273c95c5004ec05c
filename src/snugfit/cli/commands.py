"""One function a command. Each checks what it can before torch is imported."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

import snugfit
from snugfit.cli.chat import chat
from snugfit.cli.examples import examples as examples
from snugfit.cli.flags import grammar
from snugfit.cli.importing import import_libraries
from snugfit.cli.requirements import requirements, unmet
from snugfit.cli.tables import score_table
from snugfit.config.given import EXECUTION, GENERATION, RECIPE, UserSettings, generation_of
from snugfit.data.schema.prompts import columns_in
from snugfit.errors import SettingsError
from snugfit.tasks.registry import spec_of
from snugfit.utils import launchers
from snugfit.utils.terminal import printable

_ONE_INPUT = "predict needs exactly one source of input. Give either a FILE or --input TEXT."
_DEMO_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_DEMO_TEXTS = (
    "You took the money from my card two times",
    "Still no sign of the box I ordered a fortnight ago",
    "The screen goes blank whenever I open a photo",
)


def demo(out: str = "runs/demo", **execution: Any) -> None:
    bundled = files("snugfit") / "examples"
    with as_file(bundled / "support.csv") as data, as_file(bundled / "support-test.csv") as test:
        run = snugfit.train(data, test=test, model=_DEMO_MODEL, epochs=8, out=out, overwrite=True, **execution)
    print(score_table(run.metrics), end="\n\n")
    for text, prediction in zip(_DEMO_TEXTS, run.predict(_DEMO_TEXTS), strict=True):
        print(f"{prediction['label']:<10}{prediction['score']:.2f}  {text}")
    _say_where(run)


def train(as_json: bool = False, **options: Any) -> None:
    _check(options)
    run = snugfit.train(**options)
    if _leads(options) and run.finished:
        print(json.dumps(run.metrics) if as_json else score_table(run.metrics))
        if not options.get("quiet"):
            _say_where(run)


def check(as_json: bool = False, strict: bool = False, **options: Any) -> int:
    found = snugfit.check(**options)
    fields = {name: value for name, value in asdict(found).items() if name != "summary"}
    print(json.dumps(fields) if as_json else printable(str(found)))
    return 3 if strict and any(finding.level != "note" for finding in found.findings) else 0


def plan(as_json: bool = False, **options: Any) -> None:
    _check(options)
    started = time.monotonic()
    make_plan = snugfit.plan
    importing = time.monotonic() - started
    planned = make_plan(**options)
    planned = replace(planned, seconds=round(planned.seconds + importing, 1))
    print(json.dumps(asdict(planned)) if as_json else planned)


def evaluate(run: str, data: Any, as_json: bool = False, require: Sequence[str] = (), **options: Any) -> int:
    required = requirements(require)
    _screen(run, data, options, scored=True)
    if not (scores := _load(run, options).evaluate(data, **options)):
        return 0
    print(json.dumps(scores) if as_json else score_table({"score": scores}))
    for failure in (failures := unmet(required, scores)):
        print(printable(f"snugfit: {failure}"), file=sys.stderr)
    return 3 if failures else 0


def predict(
    run: str, file: str | None = None, inputs: list[str] | None = None, out: str | None = None, **options: Any
) -> None:
    from snugfit.data.formats.sources import paths_of
    from snugfit.inference import outputs

    if file is not None and inputs is not None:
        raise SettingsError(_ONE_INPUT)
    out = out if _leads({"processes": 1} | options) else None
    if out:
        outputs.refuse_to_replace(Path(out).expanduser(), paths_of(file))
    _screen(run, file, options, scored=False)
    model = _load(run, options)
    if file is None and inputs is None:
        if not _takes_prompts(model) or out:
            raise SettingsError(_ONE_INPUT)
        return chat(model, {name: value for name, value in options.items() if name in (*GENERATION, "prompt")})
    if inputs and spec_of(model.task).medium:
        raise SettingsError(
            f"A {model.task} model reads files, not --input. Give an image, a clip, a folder or a table as FILE."
        )
    columns = _columns_for(model, options.get("prompt"))
    if inputs and len(inputs) == 1 < len(columns) and _takes_prompts(model):
        columns, options["prompt"] = ["text"], "{text}"  # One text in place of several is the finished prompt.
    predictions = model.predict_rows(_as_rows(inputs, columns) if inputs else file, **options)
    if out:
        outputs.write_file(predictions, Path(out).expanduser())
    else:
        outputs.write_lines(predictions, sys.stdout)


def report(runs: list[str], **options: Any) -> None:
    print(printable(str(snugfit.report(*runs, **options))))


def serve(**options: Any) -> None:
    _check(options)
    from snugfit.api import serve

    serve.serve(**options)


def export(as_json: bool = False, **options: Any) -> None:
    made = snugfit.export(**options)
    facts = asdict(made) | ({} if made.rows else {"agreement": None, "rows_a_second": None})  # JSON has no NaN.
    print(json.dumps(facts, default=str) if as_json else printable(str(made)))


def sweep(as_json: bool = False, **options: Any) -> None:
    _check(options)
    done = snugfit.sweep(**options)
    facts = vars(done) | {"best": done.best and done.best.path}
    print(json.dumps(facts, default=str) if as_json else printable(str(done)))
    if done.best and not as_json:
        print("\n" + score_table(done.best.metrics))
    if not done.finished:
        print("The time limit was reached. To continue, repeat the command with --resume.", file=sys.stderr)
    elif done.best and not options.get("quiet"):
        _say_where(done.best)


def push(run: str, repo: str, public: bool = False) -> None:
    print(printable(snugfit.Run(run).push(repo, public=public)))


def completion(shell: str) -> None:
    import shtab

    print(shtab.complete(grammar()[0], shell))


def _takes_prompts(model: "snugfit.Run") -> bool:
    """A classifier with a prompt, as a reward model is, also reads the answer."""
    spec = spec_of(model.task)
    return "prompt" in spec.settings and spec.pipeline != "text-classification"


def _columns_for(model: "snugfit.Run", prompt: str | None) -> list[str]:
    """What each --input stands for. In chat it is one turn, unless a prompt joins several."""
    if prompt := prompt or model.prompt:
        return columns_in(prompt)
    if spec_of(model.task).reads_words:
        return ["text"]
    return [] if _takes_prompts(model) else model.text_columns


def _as_rows(inputs: list[str], columns: list[str]) -> list[dict[str, str]]:
    columns = columns or ["text"]
    if len(inputs) % len(columns):
        raise SettingsError(f"The model reads {len(columns)} texts per row. Give --input once for each of {columns}.")
    return [dict(zip(columns, inputs[at:], strict=False)) for at in range(0, len(inputs), len(columns))]


def _screen(run: str, data: Any, options: dict[str, Any], *, scored: bool) -> None:
    """Refuse what can be refused without the model. A launcher's processes must fail together, so they wait."""
    from snugfit.inference.screening import screen

    _check(options)
    how = generation_of({name: value for name, value in options.items() if name in GENERATION})
    if not launchers.place():
        screen(snugfit.Run(run), data, options, how, scored=scored)


def _load(run: str, options: dict[str, Any]) -> "snugfit.Run":
    """Takes the options that are for loading out of `options`."""
    if any((Path(run).expanduser() / name).is_file() for name in ("run.json", "model.safetensors")):
        import_libraries()
    return snugfit.load(
        run,
        device=options.pop("device", None),
        memory=options.pop("memory", None),
        processes=options.pop("processes", None),
        special_tokens=options.pop("special_tokens", None),
    )


def _leads(options: dict[str, Any]) -> bool:
    """Of a launcher's processes, only the first has results."""
    place = launchers.place()
    return place is None or not place.rank or str(options.get("processes")) == "1"


def _check(options: dict[str, Any]) -> None:
    UserSettings.of({name: value for name, value in options.items() if name in RECIPE + EXECUTION})


def _say_where(run: "snugfit.Run") -> None:
    print(
        printable(f"Saved the model in {run.path / 'model'} and the report in {run.path / 'report.html'}"),
        file=sys.stderr,
    )
