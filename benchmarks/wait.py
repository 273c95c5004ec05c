"""From the command to the saved model and its test score, on the tweets: python -m benchmarks.wait [RUN ...]

`peer` and `same` run one recipe, so their times compare like for like. The others trade quality for time.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import curve, jobs
from benchmarks.harness import GIB, measure, print_table, watch
from benchmarks.jobs import Job

CONTENDERS = {"peer": "peer", "same": "ours"}
FLAGS = {
    "fast": ["--preset", "fast"],
    "minilm": ["--model", jobs.MINILM],
    "balanced": [],
}


def by_command(job: Job, flags: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as out:
        outcome = watch("-m", "snugfit", "train", job.train, "--test", job.test, "--out", out, "--json", *flags)
    if outcome.code:
        raise SystemExit(outcome.stderr)
    return {"test": json.loads(outcome.stdout)["test"], "seconds": outcome.seconds, "peak_bytes": outcome.peak_bytes}


def row(name: str, job: Job) -> list[str]:
    result = measure(CONTENDERS[name], job) if name in CONTENDERS else by_command(job, FLAGS[name])
    scores = [f"{result['test'][score]:.3f}" for score in ("macro_f1", "accuracy")]
    found = [name, *scores, f"{result['seconds']:.0f}", f"{result['peak_bytes'] / GIB:.2f}"]
    print(found, flush=True)
    for stage, seconds in result.get("stages", {}).items():
        print(f"  {stage}: {seconds:.1f} s, {seconds / result['seconds']:.1%}", flush=True)
    return found


def compare(names: list[str], picture: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(jobs.DISTILBERT, jobs.founding_split(Path(folder)), 128, test=str(jobs.TWEETS / "test.csv"))
        rows = [row(name, job) for name in names]
    print_table(["run", "test macro-F1", "test accuracy", "seconds", "peak GiB"], rows)
    if picture:
        picture.write_text(curve.drawn({name: (float(took), float(f1)) for name, f1, _, took, _ in rows}, "peer"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RUN", help=f"Of {', '.join(CONTENDERS | FLAGS)}. Default: all.")
    parser.add_argument("--curve", type=Path, metavar="FILE", help="Draw quality against time there, as SVG.")
    given = parser.parse_args()
    compare(given.names or [*CONTENDERS, *FLAGS], given.curve)


if __name__ == "__main__":
    main()
