"""Imports point one way, and only lm/ knows which model is the embedded one."""

import ast
import re
from pathlib import Path

import networkx as nx

ROOT = Path(__file__).resolve().parents[1]
# From the top down. A file may import from its own row, and from the rows below.
LAYERS = [
    {"__main__", "metrics"},
    {"cli"},
    {"optimizers", "analysis", "integrations"},
    None,  # the program, and any other file directly in spin_dspy/
    {"execution"},
    {"scorers"},
    {"modules"},
    {"selection"},
    {"memory", "lm", "signatures"},
    {"data"},
    {"plan"},
    {"clipping", "errors", "files"},
]


def source_files():
    """By the name that each is imported under."""
    files = {}
    for folder in ("spin_dspy", "data", "optimizers", "signatures"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = path.relative_to(ROOT).with_suffix("").parts
            name = ".".join(parts if folder == "spin_dspy" else ("spin_dspy", *parts))
            files[name.removesuffix(".__init__")] = path
    return files


FILES = source_files()


def imports_of(name):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in FILES else node.module


IMPORTS = nx.DiGraph((name, used) for name in FILES for used in imports_of(name) if used in FILES)


def depth(name):
    if name == "spin_dspy":
        return -1  # it gathers the public names, so nothing inside may import it
    part = name.split(".")[1]
    listed = (index for index, layer in enumerate(LAYERS) if layer and part in layer)
    return next(listed, LAYERS.index(None))


def test_every_folder_has_its_place():
    folders = {name.split(".")[1] for name in FILES if name.count(".") > 1}
    assert folders <= set().union(*filter(None, LAYERS))


def test_no_file_imports_from_a_layer_above():
    assert len(IMPORTS) > 50
    assert [f"{name} -> {used}" for name, used in IMPORTS.edges if depth(used) < depth(name)] == []


def test_there_is_no_cycle_between_files():
    cycles = [
        sorted(files) for files in nx.strongly_connected_components(IMPORTS) if len(files) > 1
    ]
    assert cycles == []


def test_only_lm_asks_whether_the_model_is_the_embedded_one():
    asks = re.compile(
        r"is_embedded|[=!]= (EMBEDDED\b|[\"']embedded)|startswith\((EMBEDDED|\"embedded)"
    )
    outside = [name for name in FILES if not f"{name}.".startswith("spin_dspy.lm.")]
    assert [name for name in outside if asks.search(FILES[name].read_text())] == []
    inside = [used for used in FILES if f"{used}.".startswith("spin_dspy.lm.embedded.")]
    assert inside
    assert [
        (name, used) for name in outside for used in inside if IMPORTS.has_edge(name, used)
    ] == []
