"""Fill the docs' marked blocks from the stored results."""

import re
from pathlib import Path

from benchmarks import markdown
from benchmarks.command import provenance, records
from benchmarks.command.catalogue import BENCHMARKS

DOCS = provenance.ROOT / "docs"
_BLOCK = re.compile(r"^(<!-- benchmark (\S+) (\S+) -->\n).*?^(<!-- end -->)$", re.DOTALL | re.MULTILINE)
_MACHINES = re.compile(r"^(<!-- benchmark machines -->\n).*?^(<!-- end -->)$", re.DOTALL | re.MULTILINE)


def rendered(docs: Path, results: Path) -> dict[Path, str]:
    """The text that each page with a marked block, and each generated file, should have."""
    texts = {}
    for page in sorted(docs.rglob("*.md")):
        text = page.read_text(encoding="utf-8")
        _check_markers(page, text)
        names = list(dict.fromkeys(match[2] for match in _BLOCK.finditer(text)))
        if not names:
            continue
        texts[page] = _fill(page, text, names, results)
        for name in names:
            for file, draw in getattr(BENCHMARKS[name].load(), "FILES", {}).items():
                texts[page.parent / file] = draw(_figures(results, name))
    return texts


def write(docs: Path, results: Path) -> list[Path]:
    """Return the files that have changed."""
    changed = []
    for path, text in rendered(docs, results).items():
        if not path.is_file() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
            changed.append(path)
    return changed


def _check_markers(page: Path, text: str) -> None:
    """A block with no end would swallow the page, up to the end of the next block."""
    for block in text.split("\n<!-- benchmark ")[1:]:
        if "\n<!-- end -->" not in block:
            raise SystemExit(f"In {page}, <!-- benchmark {block.splitlines()[0]} has no <!-- end -->.")


def _fill(page: Path, text: str, names: list[str], results: Path) -> str:
    def block(match: re.Match) -> str:
        start, name, block_name, end = match.groups()
        if name not in BENCHMARKS or block_name not in BENCHMARKS[name].load().BLOCKS:
            raise SystemExit(f"{page} has the marker {start.strip()}, but no benchmark has that block.")
        figures = _figures(results, name)
        if not figures:
            raise SystemExit(f"{page} needs a result in {results}. Run: python -m benchmarks run {name}")
        return _between(start, BENCHMARKS[name].load().BLOCKS[block_name](figures), end)

    text = _BLOCK.sub(block, text)
    return _MACHINES.sub(lambda match: _between(match[1], _machines(results, names), match[2]), text)


def _between(start: str, content: str, end: str) -> str:
    """Markdown needs a blank line on each side of a table."""
    return f"{start}\n{content}\n\n{end}"


def _figures(results: Path, name: str) -> dict[str, dict]:
    return {part: record["figures"] for part, record in records.read(results, name).items()}


def _machines(results: Path, names: list[str]) -> str:
    """A row for each machine and set of versions. A benchmark's parts are named only if they differ in those."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        parts: dict[tuple[str, str], list[str]] = {}
        for part, record in records.read(results, name).items():
            parts.setdefault((_describe(record["machine"]), _libraries(record["versions"])), []).append(part)
        for setting, own in parts.items():
            label = name if len(parts) == 1 else " ".join([name, *own])
            groups.setdefault(setting, []).append(f"`{label}`")
    rows = [[", ".join(labels), *setting] for setting, labels in groups.items()]
    return markdown.table(["Benchmarks", "Machine", "Libraries"], rows)


def _describe(machine: dict) -> str:
    facts = [machine["cpu"], machine["instructions"]]
    if machine["cores"]:
        facts.append(f"{machine['cores']} cores")
    if machine["memory_gib"]:
        facts.append(f"{machine['memory_gib']:.0f} GiB")
    facts += [card["name"] for card in machine["gpus"] or []]
    facts.append(machine["system"])
    return ", ".join(filter(None, facts)) or "Not recorded"


def _libraries(versions: dict[str, str]) -> str:
    named = [f"{name} {versions[name]}" for name in ("torch", "transformers") if name in versions]
    return ", ".join(named) or "Not recorded"
