"""Where the public data sets are: in ../shared/data if that has them, and otherwise where `data` downloads them."""

from pathlib import Path

_BENCHMARKS = Path(__file__).resolve().parents[1]
SHARED = _BENCHMARKS.parent.parent / "shared" / "data"
DOWNLOADS = _BENCHMARKS / "downloads"


def find(name: str) -> Path | None:
    """`name` is a set's folder and a file in it, such as squad/dev-v1.1.json."""
    for folder in (SHARED, DOWNLOADS):
        if (folder / name).is_file():
            return folder / name
    return None


def path(name: str) -> Path:
    found = find(name)
    if found is None:
        raise SystemExit(f"This benchmark needs {name}. Get it with: python -m benchmarks data {name.split('/')[0]}")
    return found
