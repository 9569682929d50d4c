"""Writing a plan as text, and reading a logged one as it stands."""

import json
import re

from spin_dspy.plan.references import mentioned_steps
from spin_dspy.plan.steps import Plan, Step

_FIELD = re.compile(r"^#(Task|Agent|Server|Dependency|ExpectedOutput)[0-9]+: (.+)", re.MULTILINE)


def render(plan: Plan) -> str:
    if plan.dialect == "json":
        return json.dumps(
            {"steps": [s.model_dump(exclude_none=True) for s in plan.steps]}, indent=2
        )
    return "\n\n".join(
        f"#Task{s.number}: {s.task}\n#Agent{s.number}: {s.agent}\n"
        f"#Dependency{s.number}: {', '.join(f'#S{n}' for n in s.depends_on) or 'None'}\n"
        f"#ExpectedOutput{s.number}: {s.expected_output or s.task}"
        for s in plan.steps
    )


def read_steps(text: str) -> list[Step]:
    blocks: list[dict[str, str]] = []
    for name, value in _FIELD.findall(text):
        if name == "Task":
            blocks.append({})
        if blocks:
            blocks[-1].setdefault(name, value.strip())
    return [
        Step(
            number=number,
            task=block["Task"],
            agent=block.get("Agent", block.get("Server", "")),
            depends_on=[n for n in mentioned_steps(block.get("Dependency", "")) if 0 < n < number],
            expected_output=block.get("ExpectedOutput", ""),
        )
        for number, block in enumerate(blocks, 1)
    ]


def read_question(text: str) -> str | None:
    match = re.match(r"\s*Question:(.*?)^Plan:", text, re.DOTALL | re.MULTILINE)
    return match[1].strip() if match else None
