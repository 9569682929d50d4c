"""Fuzz the plan parsers: any text gives a plan that is valid and settled, or a cause.

    pip install atheris
    python benchmarks/fuzz.py -max_total_time=600    # or any other libFuzzer option

The first inputs are the tests' replies, in every dialect. A failing one is saved as crash-HASH.
"""

import random
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["spin_dspy.plan"], enable_loader_override=False):
    from spin_dspy import InputError, InvalidPlan, mend, validate
    from spin_dspy.plan.agents import as_agents
    from spin_dspy.plan.drafts import read_draft
    from spin_dspy.plan.text import read_steps, render

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/plan")]
dialects = import_module("test_dialects")
AGENTS = dialects.AGENTS
SEEDS = 300


def check(data: bytes) -> None:
    text = data.decode(errors="replace")
    validate(text, AGENTS)
    read_steps(text)
    with suppress(InvalidPlan, InputError):
        draft = read_draft(text, as_agents(None), named=False)
        plan = draft.mend()
        draft.kept(plan, plan.steps[:1])
    try:
        plan = mend(text, AGENTS)
    except InvalidPlan as error:
        assert error.problems
        return
    assert validate(render(plan), AGENTS).ok
    again = mend(render(plan), AGENTS)
    assert [(s.agent, s.depends_on) for s in again.steps] == [
        (s.agent, s.depends_on) for s in plan.steps
    ]


def main() -> None:
    forms = [getattr(dialects, name) for name in dir(dialects) if name.startswith("as_")]
    forms.remove(dialects.as_rows)
    corpus = tempfile.mkdtemp(prefix="spin-fuzz-")  # libFuzzer exits without Python's clean-up
    for seed in range(SEEDS):
        rng = random.Random(seed)
        text = dialects.reply(rng, dialects.random_dag(rng)[:3], rng.choice(forms))
        Path(corpus, str(seed)).write_text(text, "utf-8")
    atheris.Setup([*sys.argv, "-max_len=2000", "-timeout=20", corpus], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
