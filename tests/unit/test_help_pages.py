"""The help pages fit the Info panel, and the documentation names templates that exist."""

import re

import pytest

from tools.comfyui.workflows import find_template_files
from tools.paths import ROOT

HELP_PAGES = sorted((ROOT / "web" / "docs").glob("*.md"))
MAX_LINE_LENGTH = 28
"""The number of monospace characters that fit the Info panel, which is 285 px wide."""


@pytest.mark.parametrize("path", HELP_PAGES, ids=lambda path: path.stem)
def test_help_page_has_nothing_wider_than_the_info_panel(path):
    text = path.read_text()
    assert text.startswith("# ")
    assert not re.findall(r"^\|.*", text, re.MULTILINE)
    code_lines = [line for block in text.split("```")[1::2] for line in block.splitlines()]
    code_words = [word for span in re.findall(r"`([^`\n]+)`", text) for word in span.split()]
    assert [line for line in code_lines + code_words if len(line) > MAX_LINE_LENGTH] == []


def test_documentation_names_existing_templates_and_api_files():
    titles = [path.stem.partition(" ")[2] for path in find_template_files().values()]
    text = "\n".join(path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *HELP_PAGES))
    names = re.findall(r"templates? \*([^*]+)\*", text) + re.findall(r"\*([A-Z][^*\n]+)\* template", text)
    assert names and [name for name in names if not any(title.startswith(name) for title in titles)] == []
    file_names = {path.name for path in (ROOT / "workflows" / "api").iterdir()}
    assert set(re.findall(r"workflows/api/([\w.]+\.json)", text)) <= file_names
    assert set(re.findall(r"`(\w+\.json)`", (ROOT / "docs" / "templates.md").read_text())) == file_names
