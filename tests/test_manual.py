"""The manual's examples and the notebooks run as written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from spin_dspy.cli.main import COMMANDS, build_parser
from support.critics import answering, knows_the_sample
from support.loopback import model_server

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
YOUR_SERVER = "http://localhost:8000/v1"  # a scripted one stands in for it


def python_blocks(page):
    found = re.findall(
        r"(<!-- not run[^\n]*\n)?^```python\n(.*?)^```", page.read_text(), re.S | re.M
    )
    return [code for excuse, code in found if not excuse]


def critic(inputs):
    """Right about the sample in our own prompts. For a page's own signature, step 1 will do."""
    return knows_the_sample(inputs) if inputs.get("steps", "1.").startswith("1.") else [1]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_python_examples(page):
    with model_server(answering(critic)) as server:
        code = "\n".join(python_blocks(page)).replace(YOUR_SERVER, server.url)
        Path("example.py").write_text(code)
        done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_documented_command_parses():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    blocks = "\n".join(re.findall(r"^```(?:sh|console)\n(.*?)^```", text, re.S | re.M))
    lines = re.findall(r"^(?:\$ )?spin-dspy (\w[^|<>\n]*)", blocks, re.M)
    commands = [shlex.split(line, comments=True) for line in lines]
    assert {words[0] for words in commands} >= COMMANDS.keys() - {"demo"}
    for words in commands:
        build_parser(words[0]).parse_args(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks(path):
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=900).execute()
    assert [cell for cell in notebook.cells if cell.cell_type == "code"][-1].outputs


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_use_no_subprocess_and_show_no_machine_path(path):
    assert not re.search("subprocess|site-packages|/tmp/", path.read_text())


@pytest.mark.parametrize("arguments", [["--help"], ["compile", "--help"], ["check", "plan.txt"]])
def test_quick_commands_load_neither_dspy_nor_mlflow(arguments):
    Path("plan.txt").write_text("#Task1: Look")
    command = [sys.executable, "-X", "importtime", "-m", "spin_dspy", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    imported = set(re.findall(r"\| +(\w+)$", imports, re.M))
    assert "spin_dspy" in imported
    assert not imported & {"dspy", "mlflow", "datasets"}
