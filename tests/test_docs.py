import re
import shlex
from pathlib import Path

import pytest

from scripts import trainer_page
from scripts.settings_page import page
from snugfit.cli.flags import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def commands_in(path):
    """The arguments of each `snugfit` command."""
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", path.read_text()))
    return [shlex.split(line, comments=True) for line in re.findall(r"^snugfit (\w+ .*)$", blocks, re.MULTILINE)]


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == page()
    assert (ROOT / "docs" / "trainer-arguments.md").read_text() == trainer_page.page() + "\n"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere_and_commands_parse(path):
    text = path.read_text()
    for target in re.findall(r"\]\(([\w./-]+)(?:#.*?)?\)", text):
        assert (path.parent / target).exists()
    for words in commands_in(path):
        assert parse(words)["command"] == words[0]
