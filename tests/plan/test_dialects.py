"""Random DAGs, written in every form and with the usual damage, come back the same or not at all.

SPIN_TEST_CASES sets how many.
"""

import json
import os
import random
import re
from collections import Counter
from xml.sax.saxutils import escape

from spin_dspy import InvalidPlan, mend
from support.plans import AGENTS

CASES = int(os.environ.get("SPIN_TEST_CASES", 500))
THINGS = ["kiln", "fan", "pump", "belt", "boiler", "valve", "mill", "press", "oven", "crane"]
PLACEHOLDERS = ["{step_%s}", "${%s}", "$%s", "#E%s", "<GENERATED>-%s", "{task_%s}", "#S%s"]
NEEDS_KEYS = ["depends_on", "dependencies", "need", "needs", "dep", "blocked_by", "context"]
REASONING = [
    "<think>\n%s\n</think>\n",
    "%s\n</think>\n",
    "<thinking>\n%s\n</thinking>\n",
    "[THINK]\n%s\n[/THINK]\n",
    "<query>\n%s\n</query>\n",
    "%s\nWait, that is too much. Revised plan:\n\n",
    "First draft:\n%s\nFinal plan:\n",
]
# After these, only a number that is used again shows that the steps are not one plan.
UNMARKED = ["<musing>\n%s\n</musing>\n", "%s\nA better plan:\n", "%s\nPlan corrig\u00e9 :\n"]


def random_dag(rng):
    """Each step is its thing, its agent and the indexes of the steps that it needs."""
    things = rng.sample(THINGS, rng.randint(1, 7))
    return [
        (thing, rng.choice(AGENTS), [need for need in range(index) if rng.random() < 0.4])
        for index, thing in enumerate(things)
    ]


def spell_needs(rng, labels):
    if not labels:
        return rng.choice(["None", "none", "N/A", "-", "None (runs alongside #S1)"])
    is_run = all(isinstance(n, int) for n in labels) and labels[-1] - labels[0] == len(labels) - 1
    if is_run and labels[1:] and rng.random() < 0.5:
        return rng.choice(["#S%s-#S%s", "#S%s to #S%s", "steps %s-%s"]) % (labels[0], labels[-1])
    form = rng.choice(["#S%s", "#S%s", "#Task%s", "Step %s", "%s"])
    return rng.choice([", ", " ", " and "]).join(form % label for label in labels)


def as_rows(rng, dag, labels, with_tools):
    """Some dependencies are left to a placeholder in the arguments."""
    rows = []
    for label, (thing, agent, needs) in zip(labels, dag, strict=True):
        named = [labels[need] for need in needs]
        row = {"id": label, "task": f"Inspect the {thing}", "agent": agent}
        if with_tools:
            passed = [need for need in named if rng.random() < 0.5]
            forms = PLACEHOLDERS if all(isinstance(n, int) for n in passed) else ["{step_%s}"]
            args = {f"a{n}": rng.choice(forms) % need for n, need in enumerate(passed)}
            row |= {"tool": "look", "args": args | {"budget": rng.choice(["$1", "$2.50", "$40"])}}
            named = [need for need in named if need not in passed or rng.random() < 0.5]
        rows.append(row | {"needs": named, "output": f"Notes on the {thing}."})
    return rows


def fields(rng, row, agent_key="Agent"):
    agent = rng.choice([row["agent"]] * 4 + [row["agent"].lower(), f"{row['agent']} "])
    tools = {"Tool": row["tool"], "Args": json.dumps(row["args"])} if "tool" in row else {}
    needs = spell_needs(rng, row["needs"])
    own = {"Task": row["task"], agent_key: agent, **tools}
    return own | {"Dependency": needs, "ExpectedOutput": row["output"]}


def as_lines(rng, rows):
    form = rng.choice(["#%s%s: %s"] * 3 + ["**#%s%s:** %s", "#%s<%s>: %s", "%s %s: %s"])
    key = rng.choice(["Agent", "Server"])
    lines = []
    for row in rows:
        lines += [form % (name, row["id"], text) for name, text in fields(rng, row, key).items()]
    damage = rng.randrange(8)
    if damage == 0:
        index = rng.randrange(len(lines))
        lines[index] = lines[index].removeprefix("#")
    elif damage == 1:
        lines.sort(key=lambda line: "Expected" not in line)
    elif damage == 2:
        lines = [re.sub(r"(,| and) (#S)", r"\1\n  \2", line) for line in lines]
    return "\n".join(lines) + "\n"


def as_headings(rng, rows):
    form = rng.choice(["### Step %s: %s", "**Step %s:** %s", "%s. %s", "## Step %s\nTask: %s"])
    lines = []
    for row in rows:
        _, *rest = fields(rng, row).items()
        lines += [form % (row["id"], row["task"]), *(f"- **{k}:** {v}" for k, v in rest), ""]
    return "\n".join(lines)


def as_table(rng, rows):
    table = [{"Step": str(row["id"])} | fields(rng, row) for row in rows]
    lines = [table[0], ["---"] * len(table[0]), *(row.values() for row in table)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def as_xml(rng, rows):
    def element(row):
        inside = "".join(f"<{k}>{escape(v)}</{k}>" for k, v in fields(rng, row).items())
        return f'<step id="{row["id"]}">{inside}</step>\n'

    return f"<plan>\n{''.join(map(element, rows))}</plan>\n"


def as_json(rng, rows):
    keys = {"id": rng.choice(["id", "index", "step"]), "needs": rng.choice(NEEDS_KEYS)}
    keys |= {"output": "expected_output", "task": rng.choice(["task", "description"])}
    rows = [{keys.get(key, key): value for key, value in row.items()} for row in rows]
    if keys["task"] == "task" and rng.random() < 0.2:
        rows = [row | {"task": "inspect", "description": row["task"]} for row in rows]
    wrapper = rng.choice([None, "steps", "subtasks", "workflow"])

    def dump(part):
        value = {wrapper: part} if wrapper else part
        text = json.dumps(value, indent=1)
        return rng.choice([text] * 8 + [repr(value), re.sub(r"\}\n", "},\n", text)])

    if rows[1:] and rng.random() < 0.2:
        parts = rng.choice(["Part one:\n```json\n%s\n```\nPart two:\n%s\n", "%s and then %s\n"])
        return parts % (dump(rows[:1]), dump(rows[1:]))
    return rng.choice(["%s\n", "```json\n%s\n```\n", "<plan>%s</plan>\n"]) % dump(rows)


def write(rng, dag, form, starts=(1, 1, 1, 0)):
    start = rng.choice(starts)
    labels = list(range(start, start + len(dag)))
    if form in (as_lines, as_json) and len(dag) > 2 and rng.random() < 0.15:
        labels = [1, "2a", "2b", *range(3, len(dag))]
    rows = as_rows(rng, dag, labels, with_tools=rng.random() < 0.5)
    if rng.random() < 0.2:
        rng.shuffle(rows)
    return form(rng, rows)


def reply(rng, dag, form):
    text, damage = write(rng, dag, form), rng.randrange(9)
    if damage == 8:
        draft, text = (write(rng, each, form, starts=[1]) for each in (random_dag(rng), dag))
        return rng.choice(UNMARKED) % draft + text
    if damage in (0, 1):
        return rng.choice(REASONING) % write(rng, random_dag(rng), form) + text
    if damage == 2:
        return f"Here is the plan.\n\n{text}\nThat should answer it.\n"
    if damage == 3:
        return f"{text}\nOnce more:\n{text}"
    if damage == 4:  # cut off inside the last task
        return text[: text.rindex("Inspect the") + 7]
    return text.replace("\n", "\r\n") if damage == 5 else text


def by_thing(steps):
    things = [re.search(r"the (\w+)", step.task)[1] for step in steps]
    return sorted(
        (thing, step.agent, sorted(things[need - 1] for need in step.depends_on))
        for thing, step in zip(things, steps, strict=True)
    )


def test_the_same_dag_or_a_refusal():
    results, misread = Counter(), []
    for seed in range(CASES):
        rng = random.Random(seed)
        dag = random_dag(rng)
        form = rng.choice([as_lines, as_lines, as_json, as_json, as_headings, as_table, as_xml])
        text = reply(rng, dag, form)
        try:
            steps = mend(text, AGENTS).steps
        except InvalidPlan:
            results["cut off" if text.endswith("Inspect") else "refused"] += 1
            continue
        meant = sorted((t, agent, sorted(dag[n][0] for n in needs)) for t, agent, needs in dag)
        if by_thing(steps) == meant:
            results["the same"] += 1
        else:
            misread.append((seed, text))
    print(dict(results), "misread:", [seed for seed, _ in misread])
    assert not misread, misread[0][1]
    assert results["the same"] > 10 * results["refused"]
