import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ("spin_dspy", "data", "optimizers", "signatures")
FOR_DEVELOPERS = ("test", "lint")


def normalized(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_package_that_the_product_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [v for k, v in project["optional-dependencies"].items() if k not in FOR_DEVELOPERS]
    lines = [line for listed in (project["dependencies"], *extras) for line in listed]
    declared = {normalized(re.match(r"[\w.-]+", line)[0]) for line in lines}
    files = [path for folder in SOURCES for path in (ROOT / folder).rglob("*.py")]
    imported = {name for path in files for name in imported_names(path)}
    providers = packages_distributions()
    undeclared = {
        name
        for name in imported - sys.stdlib_module_names - {"spin_dspy"}
        if declared.isdisjoint(map(normalized, providers.get(name, [name])))
    }
    assert "dspy" in imported
    assert not undeclared
