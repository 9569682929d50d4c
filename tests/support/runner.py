"""A mock of AssetOpsBench's plan-execute runner, with its attribute names and its strictness."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class PlanStep:
    step_number: int
    task: str
    server: str
    tool: str
    dependencies: list
    expected_output: str


@dataclass
class Plan:
    steps: list
    raw: str


@dataclass
class StepResult:
    step_number: int
    task: str
    server: str
    response: str
    tool: str = ""


@dataclass
class Model:
    """Gives `plan` to the planner, and any other prompt to `answer`."""

    plan: str
    answer: object
    prompts: list = field(default_factory=list)
    model_id: str = "watsonx/some-model"

    def generate(self, prompt, temperature=0.0):
        self.prompts.append(prompt)
        if not prompt.startswith("Plan for"):
            return self.answer(prompt)
        if isinstance(self.plan, Exception):
            raise self.plan
        return self.plan


class Planner:
    def __init__(self, llm, server_field):
        self._llm, self._server_field = llm, server_field

    def generate_plan(self, question, server_descriptions):
        raw = self._llm.generate(f"Plan for {question}")
        rows = {}
        for name in ("Task", self._server_field, "Tool", "Dependency", "ExpectedOutput"):
            for number, text in re.findall(rf"#{name}(\d+): *(.+)", raw):
                rows.setdefault(int(number), {})[name] = text.strip()
        return Plan([self._step(n, rows[n]) for n in sorted(rows) if "Task" in rows[n]], raw)

    def _step(self, number, row):
        written = row.get("Dependency", "None")
        needs = [int(n) for n in re.findall(r"#S(\d+)", written)]
        if (written != "None" and not needs) or any(n >= number for n in needs):
            raise ValueError(f"step {number} has a bad dependency")
        server, tool = row.get(self._server_field, ""), row.get("Tool", "").partition("(")[0]
        return PlanStep(number, row["Task"], server, tool, needs, row.get("ExpectedOutput", ""))


class Executor:
    async def execute_plan(self, plan, question):
        return [
            StepResult(s.step_number, s.task, s.server, self._response(s), s.tool)
            for s in plan.steps
        ]

    def _response(self, step):
        return step.expected_output if step.tool == "none" else f"The output of {step.tool}"


class Runner:
    def __init__(self, llm, servers, server_field="Server"):
        self._planner, self._executor = Planner(llm, server_field), Executor()
        self.servers = servers

    async def run(self, question):
        """Leaves both kinds of log: a saved run, and what `plan-execute --json` prints."""
        plan = self._planner.generate_plan(question, self.servers)
        results = await self._executor.execute_plan(plan, question)
        saved = {"question": question, "trajectory": [asdict(result) for result in results]}
        printed = {
            "question": question,
            "plan": [asdict(step) for step in plan.steps],
            "trajectory": [
                {"step": r.step_number, "task": r.task, "tool": r.tool, "response": r.response}
                for r in results
            ],
        }
        Path("saved.json").write_text(json.dumps(saved))
        Path("printed.json").write_text(json.dumps(printed))
        return plan, results
