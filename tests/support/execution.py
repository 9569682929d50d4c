"""Short ways to write a plan and to read a run."""

import os
import sys
import time
from pathlib import Path

from spin_dspy import Plan, Step
from spin_dspy.plan.text import render

FAULTY = str(Path(__file__).with_name("faulty_server.py"))


def steps_of(*specs):
    """Each spec is an agent's name, or a tuple of it and the steps that it depends on."""
    specs = [(spec,) if isinstance(spec, str) else spec for spec in specs]
    return [
        Step(number=n, task=f"task {n}", agent=agent, depends_on=needs, expected_output="a result")
        for n, (agent, *needs) in enumerate(specs, 1)
    ]


def states(run):
    return [step.state for step in run.steps]


def calls(*specs, agent="faulty"):
    """Steps that name their tools. Each spec is a tool, or a tuple of tool, args and needs."""
    specs = [(spec, {}) if isinstance(spec, str) else spec for spec in specs]
    return [
        step.model_copy(update={"tool": tool, "args": args, "depends_on": needs})
        for step, (tool, args, *needs) in zip(steps_of(*[agent] * len(specs)), specs, strict=True)
    ]


def faulty_config(**entry):
    return {"mcpServers": {"faulty": {"command": sys.executable, "args": [FAULTY], **entry}}}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def text_of(steps):
    return render(Plan(steps=steps, dialect="fork" if steps[0].tool else "spin"))


def replies(prompts=None, **fields):
    """A script for every module of a run. A field is a value, or a function of the inputs."""
    fields = {
        "lacks_essential": False,
        "question": "none",
        "outcome": "predicted",
        "status": "accomplished",
        "can_answer_now": False,
        "confidence": 90,
        "rationale": "scripted",
        "found": True,
        "answer": "It is so.",
        "cited_steps": [1],
        **fields,
    }

    def script(inputs, names):
        if prompts is not None:
            prompts.append((names, inputs))
        return {n: fields[n](inputs) if callable(fields[n]) else fields[n] for n in names}

    return script
