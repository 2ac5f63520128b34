"""The examples in the manual and in docstrings run unmodified."""

import doctest
import importlib
import re
import subprocess
import sys

import pytest
from paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [
    *ROOT.glob("*.py"),
    *(p for i in ROOT.glob("*/__init__.py") for p in i.parent.rglob("*.py")),
]


def extract_python_blocks(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [*filter(extract_python_blocks, PAGES)], ids=lambda page: page.name
)
def test_page_runs_from_top_to_bottom(page, tmp_path):
    if "import torch" in extract_python_blocks(page):
        pytest.importorskip("torch")
    script = tmp_path / "page.py"
    script.write_text(
        "import shardplan\nshardplan.emulate_devices(8)\n" + extract_python_blocks(page)
    )
    process = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "path", [p for p in SOURCES if ">>> " in p.read_text()], ids=lambda p: p.name
)
def test_docstring_examples(path):
    name = ".".join(["shardplan", *path.relative_to(ROOT).with_suffix("").parts])
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted and not result.failed


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
