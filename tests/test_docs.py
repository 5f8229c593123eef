"""The manual's links, its API reference, and the examples of docs/extending.md."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import reference
from harness import TESTS, python, sampled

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


@pytest.mark.parametrize("module", reference.PUBLIC_MODULES)
def test_every_public_name_has_a_docstring(module):
    found = (getattr(import_module(module), name) for name in import_module(module).__all__)
    # A dataclass without one gets its signature.
    assert [x for x in found if not x.__doc__ or x.__doc__.startswith(f"{x.__name__}(")] == []


@pytest.mark.exhaustive
def test_the_reference_explains_every_public_name_and_the_rules_that_the_manual_links_to():
    text = "\n\n".join(reference.sections())
    explained = set(re.findall(r"^### `([\w.]+)`$", text, re.MULTILINE))
    for module in map(import_module, reference.PUBLIC_MODULES):
        assert set(module.__all__) - explained == set()
    assert {"voltrl.tasks.bridge.pbn", "voltrl.envs.seeds"} <= explained
    assert "](#" not in text


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 24_000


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


@pytest.mark.slow
@pytest.mark.parametrize("tunes", sampled([(False,), (True,)], [(False,)]))
def test_the_tutorial_shows_what_it_says(tunes):
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    shop, use = (code for language, code in FENCED.findall(text) if language == "python")
    commands = re.findall(r"^voltrl (.*)", text, re.MULTILINE)
    Path("shop.py").write_text(shop)
    said = {}
    for command, *words in (shlex.split(x) for x in commands if tunes or "search" not in x):
        said[command] = python("-m", "voltrl", command, *words).stdout
        if command == "diagnose":
            assert "observation[1] was always 0" in said[command]
            Path("shop.py").write_text(shop.replace("self.day // 7", "(self.day % 7)"))
    assert "Nothing is amiss" in said["check"]
    assert "Finding" not in said["train"]
    assert float(said["compare"].splitlines()[2].split()[2]) == pytest.approx(45, abs=8)
    Path("use.py").write_text(use)
    baked = [int(line.split()[1]) for line in python("use.py").stdout.splitlines()]
    assert min(baked[5:]) > max(baked[:5])
    assert Path("report/report.html").exists() == tunes


@pytest.mark.slow
def test_the_readmes_examples_run():
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    (program,) = (code for language, code in FENCED.findall(text) if language == "python")
    assert "trained is better than random" in python("-c", program).stdout
    commands = map(shlex.split, re.findall(r"^voltrl ([^.\n]*)$", text, re.MULTILINE))
    said = "".join(python("-m", "voltrl", *words).stdout for words in commands)
    assert "runs/first is better than random" in said
