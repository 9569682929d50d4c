"""Small synthetic runs for the gate's tests."""

from itertools import product

from spin_dspy.data.runs import Label, Run, StepRecord

ASSETS = ("feed pump", "cooling fan", "air dryer", "steam valve", "ore crusher", "main hoist")
SIGNALS = ("pressure", "vibration", "speed", "current")
APOLOGY = "Sorry, I could not reach the historian."


def record(number, task, output=None, agent="plant", after=(), **fields):
    fields.setdefault("state", "planned" if output is None else "done")
    return StepRecord(
        number=number, task=task, agent=agent, depends_on=list(after), output=output, **fields
    )


def bare_run(steps, covered_at, answered_at=None, scenario="s", **fields):
    """A run of which only the length and the labels matter."""
    records = [record(number, f"task {number}") for number in range(1, steps + 1)]
    return Run("q", records, scenario=scenario, label=Label(covered_at, answered_at), **fields)


def plant_run(asset, signal, covered_at, works=True):
    """One three-step plan, under a query that needs its first `covered_at` steps."""
    subject = f"the {signal} of the {asset}"
    query = (
        f"Fetch yesterday's readings of {subject}.",
        f"Were there anomalies in {subject} yesterday?",
        f"Look for anomalies in {subject} yesterday, and open a repair order.",
    )[covered_at - 1]
    tasks = (
        f"Fetch yesterday's readings of {subject}",
        f"Detect anomalies in {subject}",
        f"Open a repair order for the {asset}",
    )
    outputs = (
        f"Yesterday {subject} had 96 readings between 4.1 and 5.3.",
        f"There were two anomalies in {subject}, at 03:15 and 17:40.",
        f"Repair order 12 is open for the {asset}.",
    )
    steps = [
        record(number, task, output if works else APOLOGY, agent, after=range(1, number))
        for number, task, output, agent in zip(
            (1, 2, 3), tasks, outputs, ("sensors", "analysis", "orders"), strict=True
        )
    ]
    label = Label(covered_at, covered_at if works else None)
    return Run(query, steps, scenario=query, label=label)


def plant_runs():
    """72 scenarios, of which every fourth fails."""
    cases = product(ASSETS, SIGNALS, (1, 2, 3))
    return [plant_run(*case, works=index % 4 > 0) for index, case in enumerate(cases)]
