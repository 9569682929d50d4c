"""Short ways to write a plan and to read a run."""

from spin_dspy import Step


def steps_of(*specs):
    """Each spec is an agent's name, or a tuple of it and the steps that it depends on."""
    specs = [(spec,) if isinstance(spec, str) else spec for spec in specs]
    return [
        Step(number=n, task=f"task {n}", agent=agent, depends_on=needs, expected_output="a result")
        for n, (agent, *needs) in enumerate(specs, 1)
    ]


def states(run):
    return [step.state for step in run.steps]
