import json

import dspy
import pytest

from spin_dspy.cli.main import main
from spin_dspy.data.sample import SAMPLE


@pytest.fixture(autouse=True)
def empty_reply_cache(tmp_path):
    before = dspy.cache
    dspy.configure_cache(disk_cache_dir=str(tmp_path / "cache"))
    yield
    dspy.cache = before


@pytest.fixture
def cli(capsys):
    """Run a command with --json. Returns its status, its result and its notes."""

    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else None, err

    return run


@pytest.fixture
def compile_on(cli):
    def run(server, *arguments):
        model = ("--lm", "hosted_vllm/test", "--api-base", server.url)
        return cli("compile", SAMPLE, *model, "--risk", "0.05", *arguments)

    return run
