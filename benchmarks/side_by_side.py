"""The figures and the table of a job that snugfit and its peers have all run."""

from benchmarks.harness import GIB

HEADER = ["Job", "Run with", "Rows/s", "Peak memory, GiB", "snugfit's speed-up"]
# How the docs show these labels of the stored results.
TITLES = {
    "Trainer as written": "Trainer, dynamic padding",
    "Trainer at its best": "Trainer, fastest settings",
    "Trainer at its best: length-grouped": "Trainer, grouped by length",
}


def figures(results: dict[str, dict]) -> dict[str, dict]:
    """`results` has each contender's `speed`, and its `peak_bytes` if that was measured. One is named snugfit."""
    contenders = {}
    for label, result in results.items():
        contenders[label] = {"rows_a_second": result["speed"]}
        if "peak_bytes" in result:
            contenders[label]["peak_gib"] = result["peak_bytes"] / GIB
        if label != "snugfit":
            contenders[label]["snugfit_speedup"] = results["snugfit"]["speed"] / result["speed"]
    return contenders


def rows(contenders: dict[str, dict], decimals: int) -> list[list[str]]:
    found = []
    for label, own in contenders.items():
        peak = f"{own['peak_gib']:.2f}" if "peak_gib" in own else ""
        speedup = times(own["snugfit_speedup"]) if "snugfit_speedup" in own else ""
        found.append([TITLES.get(label, label), f"{own['rows_a_second']:.{decimals}f}", peak, speedup])
    return found


def times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
