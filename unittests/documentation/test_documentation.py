"""The Python examples of each page run, top to bottom, as one script in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.host

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def script_of(page):
    """Each example keeps its line numbers, so that a traceback points into the page."""
    text, script = page.read_text(), ""
    for example in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n")) + example[1]
    return script


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name == "README.md" or script_of(page)],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path):
    script = script_of(page)
    assert script, f"{page.name} has no example"
    if "paddleformers" in script:
        pytest.importorskip("paddleformers")
    path = tmp_path / f"{page.stem}_examples.py"
    path.write_text(script)
    command, environment = [sys.executable, path], dict(os.environ)
    if "\ndef test_" in script:  # it is written for this suite, with its fixtures and helpers
        command[1:1] = "-m", "pytest", "-p", "conftest"
        environment["PYTHONPATH"] = f"{ROOT / 'unittests'}:{environment.get('PYTHONPATH', '')}"
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_under_another_name_for_python(page):
    assert set(re.findall(r"^ *``` *(py\w*)", page.read_text(), re.I | re.M)) <= {"python"}


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_every_link_leads_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []
