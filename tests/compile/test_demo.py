"""What a newcomer reads. The gate is the real one, and the model is scripted."""

import re

import pytest

from spin_dspy.cli.main import main
from support.critics import answering, guesses
from support.loopback import model_server


@pytest.mark.slow
@pytest.mark.usefixtures("mlflow_store", "empty_reply_cache")
def test_it_opens_on_a_cut_and_ends_on_a_short_table_and_who_decides(capsys):
    with model_server(answering(guesses)) as server:
        assert main(["demo", "--lm", "test", "--api-base", server.url]) == 0
    first, _, last = capsys.readouterr().out.partition("\n2. ")
    assert re.findall(r"^ +(run|skip) ", first, re.M) == ["run", "run", "skip", "skip"]
    rows = re.findall(r"(\d+) +(\d+%) +(\d+%) +([\d.]+)$", last, re.M)
    assert 2 <= len(rows) == len(set(rows)) <= 8
    assert last.splitlines()[-1].startswith("The gate decides every plan")
