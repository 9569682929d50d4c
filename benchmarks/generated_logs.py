"""Synthetic logs of any size, for timing. They say nothing about the quality of a critic."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RUNS_PER_SCENARIO = 5
FILES_PER_FOLDER = 2_000

Record = dict[str, Any]

_KINDS = ("pump", "boiler", "fan", "compressor", "conveyor", "mixer", "turbine", "kiln", "press")
_SIGNALS = ("vibration", "pressure", "flow rate", "bearing temperature", "current", "speed", "load")
_SITES = ("Northgate", "Riverside", "Old Quarry", "Harbour", "Eastfield", "Hilltop")
_MONTHS = ("January", "March", "April", "June", "July", "September", "October", "December")
_FETCH = ("Fetch", "Download", "Retrieve", "Get", "Pull")

_SENSORS = ("iot", "sensors", "List the sensors of {asset} at {site}")
_HISTORY = ("iot", "history", "{fetch} the {signal} readings of {asset} for {period}")
_MODES = ("fmsr", "failure_modes", "{fetch} the failure modes of {asset}")
_LINK = ("fmsr", "relevance", "Find which failure modes of {asset} show in its {signal}")
_ANOMALIES = ("tsfm", "anomalies", "Detect anomalies in the {signal} of {asset}")
_FORECAST = ("tsfm", "forecast", "Forecast the {signal} of {asset} for the week after {period}")
_ORDERS = ("wo", "work_orders", "{fetch} the work orders of {asset} for {period}")
_ADVISE = ("wo", "recommend", "Recommend a work order for {asset} from these findings")
_QUESTIONS = (
    ("Which sensors does {asset} at {site} have?", [_SENSORS]),
    ("Show the {signal} of {asset} at {site} in {period}.", [_HISTORY]),
    ("What work was done on {asset} at {site} in {period}?", [_ORDERS]),
    ("Which failures of {asset} at {site} would its {signal} reveal?", [_MODES, _LINK]),
    ("Was the {signal} of {asset} at {site} unusual in {period}?", [_HISTORY, _ANOMALIES]),
    ("Predict the {signal} of {asset} at {site} from {period}.", [_SENSORS, _HISTORY, _FORECAST]),
    (
        "Check the {signal} of {asset} at {site} in {period}, and advise on maintenance.",
        [_HISTORY, _ANOMALIES, _MODES, _LINK, _ADVISE],
    ),
)
_PADDING = (
    ("iot", "none", "Summarise the findings on {asset} for the operator"),
    ("iot", "assets", "Confirm that {asset} belongs to {site}"),
    ("tsfm", "none", "Present the {signal} results for {period} as a table"),
    _ORDERS,
    _MODES,
    _SENSORS,
)


def write_lines(folder: Path, count: int) -> None:
    """Write one JSON Lines file in the minimal form, with the labels in it."""
    folder.mkdir(parents=True)
    with (folder / "runs.jsonl").open("w") as file:
        file.writelines(json.dumps(run) + "\n" for run in generated_runs(count))


def write_files(folder: Path, outcomes: Path, count: int) -> None:
    """Write a file for each run, as a plan-execute runner does, and an outcomes file."""
    labels = []
    for number, run in enumerate(generated_runs(count)):
        name = f"batch{number // FILES_PER_FOLDER}/{run['id']}.json"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(_as_saved_run(run), indent=2))
        labels.append({"run": name, **{key: run[key] for key in ("covered_at", "answered_at")}})
    outcomes.write_text("".join(json.dumps(label) + "\n" for label in labels))


def write_chats(folder: Path, count: int) -> None:
    """Write OpenAI conversations of two turns each, so that half of the runs have a context."""
    folder.mkdir(parents=True)
    runs = generated_runs(count)
    with (folder / "chats.jsonl").open("w") as file:
        for first, second in zip(runs, runs, strict=False):
            messages = [*_as_messages(first), *_as_messages(second)]
            file.write(json.dumps({"id": first["id"], "messages": messages}) + "\n")


def generated_runs(count: int, seed: int = 0) -> Iterator[Record]:
    """Tight, padded, doubled and insufficient plans, with outputs of very unequal lengths."""
    rng = random.Random(seed)
    for number in range(count):
        scenario = random.Random(f"{seed}:{rng.randrange(max(1, count // RUNS_PER_SCENARIO))}")
        question, needed = scenario.choice(_QUESTIONS)
        words = {
            "asset": f"{scenario.choice(_KINDS)} {scenario.randrange(1, 900)}",
            "signal": scenario.choice(_SIGNALS),
            "site": scenario.choice(_SITES),
            "period": f"{scenario.choice(_MONTHS)} {scenario.randrange(2015, 2026)}",
        }
        lead_in = [_PADDING[1]] * (rng.random() < 0.4)
        insufficient = len(needed) > 1 and rng.random() < 0.08
        plan = lead_in + (needed[:-1] if insufficient else needed)
        covered_at = None if insufficient else len(plan)
        plan += rng.sample(_PADDING[:3] if insufficient else _PADDING, rng.choice((0, 0, 1, 2, 3)))
        plan *= 2 if rng.random() < 0.04 else 1
        steps = [_step(place, *template, words, rng) for place, template in enumerate(plan, 1)]
        failed = any('"error"' in step["output"] for step in steps[:covered_at])
        yield {
            "id": f"run-{number}",
            "synthetic": True,
            "query": question.format(**words),
            "steps": steps,
            "answer": f"Findings on {words['asset']}: {steps[-1]['output'][:200]}",
            "covered_at": covered_at,
            "answered_at": None if failed else covered_at,
        }


def _step(
    number: int, agent: str, tool: str, task: str, words: dict[str, str], rng: random.Random
) -> Record:
    expected = f"The {tool.replace('_', ' ').replace('none', 'summary')} of {words['asset']}"
    result: Record = {"error": f"no data for {words['asset']}"}
    if rng.random() > 0.07:
        rows = range(min(200, 1 + int(rng.lognormvariate(1.0, 1.1))))
        readings = [{"day": day, "value": round(rng.gauss(50, 15), 2)} for day in rows]
        result = {"asset": words["asset"], "signal": words["signal"], "rows": readings}
    return {
        "task": task.format(fetch=rng.choice(_FETCH), **words),
        "agent": agent,
        "depends_on": [number - 1] if number > 1 and rng.random() < 0.8 else [],
        "expected_output": expected,
        "tool": tool,
        "args": {"asset": words["asset"], "site": words["site"]},
        "output": expected if tool == "none" else json.dumps(result, indent=2),
    }


def _as_messages(run: Record) -> Iterator[Record]:
    yield {"role": "user", "content": run["query"]}
    for number, step in enumerate(run["steps"]):
        call_id = f"call_{run['id']}_{number}"
        function = {"name": step["tool"], "arguments": json.dumps(step["args"])}
        calls = [{"id": call_id, "type": "function", "function": function}]
        yield {"role": "assistant", "content": None, "tool_calls": calls}
        yield {"role": "tool", "tool_call_id": call_id, "content": step["output"]}
    yield {"role": "assistant", "content": run["answer"]}


def _as_saved_run(run: Record) -> Record:
    plan: list[Record] = []
    trajectory: list[Record] = []
    for number, step in enumerate(run["steps"], 1):
        both = {"step": number, "task": step["task"], "server": step["agent"], "tool": step["tool"]}
        expected = {"dependencies": step["depends_on"], "expected_output": step["expected_output"]}
        plan.append(both | {"tool_args": {}} | expected)
        result = {"tool_args": step["args"], "response": step["output"], "error": None}
        trajectory.append(both | result)
    header = {"run_id": run["id"], "question": run["query"], "answer": run["answer"]}
    return header | {"plan": plan, "trajectory": trajectory}
