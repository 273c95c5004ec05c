"""Print docs/settings.md, from the settings: python scripts/settings_page.py > docs/settings.md"""

from dataclasses import fields

from snugfit.config.settings import Execution, Generation, Recipe, flag, help_text

INTRODUCTION = """# Settings

Each setting is a flag (`--batch-size 16`), a keyword (`batch_size=16`) and a key in a YAML, JSON or TOML file given
with `--config` (`batch_size: 16`). Flags and keywords win over the file, which may also hold `data`, `eval`,
`test` and `out`.
An on/off flag has a `--no-` form. `scripts/settings_page.py` writes this page.
"""
MEANINGS = {
    Recipe: "These change the result.",
    Execution: "These change only rounding.",
    Generation: "These are for `evaluate` and `predict`, as flags or keywords.",
}


def page() -> str:
    lines = [INTRODUCTION]
    for kind, meaning in MEANINGS.items():
        lines += [f"## {kind.__name__}", "", meaning, "", "| Flag | Meaning |", "|---|---|"]
        for setting in (setting for setting in fields(kind) if setting.metadata["help"]):
            usage = f"{flag(setting.name)} {setting.metadata['metavar']}".strip().replace("|", r"\|")
            lines.append(f"| `{usage}` | {help_text(setting)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
