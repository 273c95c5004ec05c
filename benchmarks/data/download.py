"""Download a data set, and compare its files with those that the stored results were measured on."""

import hashlib
import http.client
import json
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path

from benchmarks import data
from benchmarks.data.sources import SOURCES

CHECKSUMS = json.loads((Path(__file__).parent / "checksums.json").read_text(encoding="utf-8"))


def fetch(address: str) -> bytes:
    print(f"  {address}", flush=True)
    with urllib.request.urlopen(address, timeout=60) as response:
        return response.read()


def credit(name: str) -> str:
    source = SOURCES[name]
    return f"{source.credit}. Licence: {source.licence}. {source.note}".strip()


def get(name: str) -> bool:
    """Download it unless it is there. Return whether it is there now."""
    print(f"{name}\n  {credit(name)}", flush=True)
    present = [data.find(f"{name}/{file}") for file in CHECKSUMS[name]]
    if all(present):
        print(f"  It is already in {present[0].parent}.")
        return True
    try:
        files = SOURCES[name].build(fetch)
        _write(data.DOWNLOADS / name, files | {"CREDIT.txt": f"{credit(name)}\n".encode()})
    except (OSError, http.client.HTTPException, subprocess.CalledProcessError) as error:
        print(f"Cannot get {name}: {error}.", file=sys.stderr)
        return False
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        print(f"Cannot get {name}: a download is not in its makers' format ({error!r}).", file=sys.stderr)
        return False
    for file, content in files.items():
        if hashlib.sha256(content).hexdigest() != CHECKSUMS[name][file]:
            print(f"Warning: {name}/{file} differs from the file that the docs' figures are from.", file=sys.stderr)
    print(f"  It is now in {data.DOWNLOADS / name}.")
    return True


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """A file appears only when it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for name, content in files.items():
            staged = Path(staging, Path(name).name)
            (folder / name).parent.mkdir(exist_ok=True)
            staged.write_bytes(content)
            staged.replace(folder / name)
