"""The manual's links, its API reference, and the examples of docs/extending.md."""

import re
import shlex
from pathlib import Path

import pytest
from harness import TESTS, python

import voltrl
import voltrl.settings

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_reference_has_every_public_name():
    named = re.findall(r"`(\w+)[`(]", prose(ROOT / "docs/api.md"))
    assert {*voltrl.__all__, *voltrl.settings.__all__} - {*named} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    links = re.findall(r'(?:\]\(|src=")([^)":]+)[)"]', prose(page))
    assert [link for link in links if not resolves(page, link)] == []


@pytest.mark.slow
def test_the_examples_of_extending_run():
    blocks = FENCED.findall((ROOT / "docs/extending.md").read_text(encoding="utf-8"))
    for code in (code for language, code in blocks if language == "python"):
        Path(re.match(r"# (\w+\.py)\n", code)[1]).write_text(code)
    # Installing the example plugin has tests of its own.
    scripts = [code for language, code in blocks if language == "sh" and "pip " not in code]
    assert scripts
    for program, *words in map(shlex.split, "".join(scripts).splitlines()):
        python(*{"python": [], "voltrl": ["-m", "voltrl"]}[program], *words)
    python("my_plugin.py")
