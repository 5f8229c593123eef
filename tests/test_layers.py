"""The import rules of docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import voltrl
from voltrl.collectors.rollouts import Collector
from voltrl.plugins import offered
from voltrl.utils.exports import HOMES

CORE = [
    *("cli", "api", "runs", "learning", "data"),
    *("evaluation", "replay", "collectors", "policies", "objectives", "envs"),
    *("presets", "settings", "utils", "plugins", "migrations"),
]
ABOVE = ("algorithms", "tasks", "extensions")
SOURCE = Path(voltrl.__file__).parent
FOLDERS = [
    *(f"{f.parts[-3]}/{f.parts[-2]}" for a in ABOVE for f in SOURCE.glob(f"{a}/*/__init__.py")),
    *(f"extensions/{file.stem}" for file in SOURCE.glob("extensions/[a-z]*.py")),
]


def trees(part, but=""):
    files = [*(SOURCE / part).rglob("*.py"), *SOURCE.glob(f"{part}.py")]
    assert files
    return [ast.parse(file.read_text()) for file in files if file.name != but]


def nodes(part, but=""):
    return [node for tree in trees(part, but) for node in ast.walk(tree)]


def imports(part, but=""):
    """Those from `voltrl` itself are followed to where the name lives."""
    for node in nodes(part, but):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                exported = node.module == "voltrl" and alias.name in voltrl.__all__
                home = getattr(voltrl, alias.name).__module__ if exported else node.module
                yield f"{home}.{alias.name}"


def private(names):
    return {name for name in names if re.fullmatch("_[a-zA-Z].*", name)}


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count. The lazy exports of `voltrl` are followed to their homes."""
    parts = (file.relative_to(SOURCE).with_suffix("").parts for file in SOURCE.rglob("*.py"))
    modules = {".".join(("voltrl", *each)): "/".join(each) for each in parts if len(each) > 1}
    graph = {}
    for module, part in modules.items():
        names = {found for name in imports(part) for found in (name, name.rpartition(".")[0])}
        names |= {f"{name}.__init__" for name in names if not module.startswith(f"{name}.")}
        graph[module] = names & modules.keys()
    assert sum(map(len, graph.values())) > len(graph)
    TopologicalSorter(graph).prepare()


def test_no_library_is_patched_with_mocks():
    assert [name for name in imports(".") if "mock" in name] == []


def test_every_package_has_its_place():
    found = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    found |= {path.stem for path in SOURCE.glob("*.py") if not path.stem.startswith("__")}
    assert found == {*CORE, *ABOVE}


@pytest.mark.parametrize("package", CORE)
def test_a_core_package_imports_only_from_those_below_it(package):
    level = CORE.index(package)
    forbidden = tuple(f"voltrl.{above}." for above in (*ABOVE, *CORE[:level]))
    forbidden += ("lightning",) * (level > CORE.index("data"))
    forbidden += ("torch",) * (level >= CORE.index("settings") and package != "utils")
    forbidden += tuple(f"voltrl.settings.{name}" for name in HOMES)
    # A workaround imports its library only when it is used.
    names = imports(package, but="workarounds.py")
    assert [name for name in names if name.startswith(forbidden)] == []


@pytest.mark.parametrize("package", CORE[:-1])
def test_the_core_names_no_algorithm_or_task(package):
    own = {cls.family for cls in offered("envs").values() if ".tasks." in cls.__module__}
    names = "|".join({*offered("algos"), *own, "ppo", "rnd", "evolution"})
    for tree in trees(package, but="exports.py"):
        assert re.findall(rf"(?i)(?<![a-z])(?:{names})(?![a-z]|_craze)", ast.unparse(tree)) == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_no_other_and_nothing_private(folder):
    own, above = f"voltrl.{folder.replace('/', '.')}.", tuple(f"voltrl.{a}." for a in ABOVE)
    outside = [n for n in imports(folder) if n.startswith("voltrl.") and not n.startswith(own)]
    assert outside
    assert [name for name in outside if name.startswith(above) or "._" in name] == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_neither_uses_nor_overrides_a_private_member_of_the_core(folder):
    found = nodes(folder)
    used = private(node.attr for node in found if isinstance(node, ast.Attribute))
    members = (member for node in found if isinstance(node, ast.ClassDef) for member in node.body)
    methods = private(node.name for node in members if isinstance(node, ast.FunctionDef))
    stored = {n.attr for n in found if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store}
    assert used - methods - stored - {"_make", "_replace"} == set()
    bases = ("Algorithm", "GradientAlgorithm", "RolloutDataModule", "BatchedEnv", "Network")
    core = [base for name in bases for base in getattr(voltrl, name).__mro__]
    core += Collector.__mro__
    inherited = {
        name for base in core if base.__module__.startswith("voltrl") for name in vars(base)
    }
    assert methods & inherited == set()
