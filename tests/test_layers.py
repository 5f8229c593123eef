import ast
from pathlib import Path

import voltrl

TOP_TO_BOTTOM = [
    *("cli", "runs", "algorithms", "data"),
    *("evaluation", "acting", "policies", "objectives", "tasks", "envs", "settings"),
]
SOURCE = Path(voltrl.__file__).parent


def imports(package):
    for file in (SOURCE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_from_those_below_it():
    assert {folder.parent.name for folder in SOURCE.glob("*/__init__.py")} == set(TOP_TO_BOTTOM)
    for level, package in enumerate(TOP_TO_BOTTOM):
        forbidden = tuple(f"voltrl.{above}" for above in TOP_TO_BOTTOM[:level])
        forbidden += ("lightning",) * (level > TOP_TO_BOTTOM.index("data"))
        forbidden += ("torch",) * (package == "settings")
        assert [name for name in imports(package) if name.startswith(forbidden)] == []
