"""The judges of runs: which steps one needed, how it went wrong, and how well it did."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import dspy
from pydantic import conlist

from spin_dspy.clipping import clip_middle
from spin_dspy.data.context import with_context
from spin_dspy.data.prefixes import as_planned
from spin_dspy.data.run_text import outputs_text, tasks_text
from spin_dspy.data.runs import Label, Run, StepRecord
from spin_dspy.lm.exchange import BadReply
from spin_dspy.lm.small import is_small, prompt_characters
from spin_dspy.modules.plan_critic import list_steps
from spin_dspy.signatures.judge import (
    FindAnswer,
    FindFailureModes,
    LabelGoals,
    ScoreRun,
    SettleSteps,
)

# Characters for the outputs. The tasks and the expected behaviour get half as much.
ROOM = 16_000
GIVE_UP_AFTER = 5  # a judge's unusable replies in a row
JUDGED = tuple(ScoreRun.output_fields)

# Characters for `OutputReader`, which a slow local model must read before a call times out.
TASK_SHOWN, OUTPUT_SHOWN, ANSWER_SHOWN = 160, 240, 400

Inquiry = tuple[dspy.Predict, dict[str, str]]  # a predictor, and its inputs


def room_for(lm: dspy.BaseLM) -> int:
    return min(ROOM, prompt_characters(lm) // 3)


class OutputReader(dspy.Module):
    """Sorts the unscored steps of a run that passed, in one short call."""

    def __init__(self) -> None:
        super().__init__()
        self.settle = dspy.Predict(SettleSteps)

    def forward(self, run: Run) -> dspy.Prediction:
        """Return the sets `.needed` and `.needless`, or raise `ModelError`."""
        predictor, inputs = self.call(run)
        step = {"type": "integer", "enum": sorted(run.unscored)}
        steps = {"type": "array", "items": step, "maxItems": len(run.unscored)}
        reply = predictor(**inputs, config={"field_schemas": {"needed": steps, "needless": steps}})
        needed, needless = set(reply.needed), set(reply.needless)
        return dspy.Prediction(needed=needed - needless, needless=needless - needed)

    def call(self, run: Run) -> Inquiry:
        return self.settle, {
            "query": with_context(run.query, run.context),
            "expected": clip_middle(run.expected or "not given", ANSWER_SHOWN),
            "tasks": tasks_text(run, TASK_SHOWN * len(run.steps)),
            "outputs": outputs_text(run, OUTPUT_SHOWN * len(run.steps)),
            "answer": clip_middle(run.answer or "not logged", ANSWER_SHOWN),
            "undecided": ", ".join(map(str, sorted(run.unscored))),
        }


class Judge(dspy.Module):
    """Labels a run that has no grade. It asks twice, to judge the plan blind to outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.find_goals = dspy.Predict(LabelGoals)
        self.find_answer = dspy.Predict(FindAnswer)

    def forward(self, run: Run) -> dspy.Prediction:
        """Return `.label` and `.rationale`, or raise `ModelError`."""
        lm, numbers = dspy.settings.lm, range(1, len(run.steps) + 1)
        replies = [
            predictor(**inputs, **_constraints(predictor, run))
            for predictor, inputs in self.calls(run, lm)
        ]
        goals, complete = frozenset(replies[0].goals), replies[0].complete
        answered_at = (replies[1].answered_at or None) if run.executed else None
        if (complete and not goals) or not goals.issubset(numbers):
            raise BadReply(f"{lm.model} gave the goals {sorted(goals)} of {len(numbers)} steps")
        if answered_at is not None and answered_at not in numbers:
            raise BadReply(f"{lm.model} gave answered_at {answered_at} of {len(numbers)} steps")
        # An answer from a plan that is said to give none speaks against the label.
        is_sure = all(reply.sure for reply in replies) and (complete or answered_at is None)
        label = Label(None, answered_at, is_sure, lm.model, goals=goals or None, complete=complete)
        rationale = " ".join(reply.rationale for reply in replies).strip()
        return dspy.Prediction(label=label.for_plan(run.steps), rationale=rationale)

    def calls(self, run: Run, lm: dspy.BaseLM) -> list[Inquiry]:
        room, query = room_for(lm), with_context(run.query, run.context)
        plan = {"query": query, "steps": list_steps(as_planned(run.steps))}
        calls = [(self.find_goals, plan)]
        if run.executed:
            evidence = {
                "query": query,
                "expected": clip_middle(run.expected or "not given: go by the query", room // 2),
                "tasks": tasks_text(run, room // 2),
                "outputs": outputs_text(run, room),
            }
            calls.append((self.find_answer, evidence))
        return calls

    def can_read(self, run: Run, lm: dspy.BaseLM) -> bool:
        """Whether the query, its context and the plan fit whole. A cut could hide a request."""
        _, inputs = self.calls(run, lm)[0]
        return sum(map(len, inputs.values())) <= prompt_characters(lm)


def _constraints(predictor: dspy.Predict, run: Run) -> dict[str, Any]:
    """The embedded model may write only steps' numbers. Its own `sure` would mean nothing."""
    if not is_small():
        return {}
    numbers = tuple(range(1, len(run.steps) + 1))
    kind: Any = Literal[(0, *numbers)]
    field = "answered_at"
    if "goals" in predictor.signature.output_fields:
        step: Any = Literal[numbers]
        field, kind = "goals", conlist(step, min_length=1, max_length=len(numbers))
    return {
        "signature": predictor.signature.with_updated_fields(field, type_=kind),
        "config": {"needed_fields": [field]},
    }


class FailureJudge(dspy.Module):
    """Names a run's failure modes. It sees no run's name or folder, so it is blind to the arm."""

    def __init__(self) -> None:
        super().__init__()
        self.find = dspy.Predict(FindFailureModes)

    def forward(self, run: Run) -> dspy.Prediction:
        """Return `.modes` and `.rationale`, or raise `ModelError`."""
        room = room_for(dspy.settings.lm)
        steps = [
            step.model_copy(update={"task": f"[{step.agent}] {step.task}"}) for step in run.steps
        ]
        reply = self.find(
            query=clip_middle(run.query, room // 2),
            tasks=tasks_text(replace(run, steps=steps), room // 2),
            outputs=outputs_text(run, room),
            config={"needed_fields": ["modes"]},
        )
        return dspy.Prediction(modes=sorted(set(reply.modes)), rationale=reply.rationale)


class BenchJudge(dspy.Module):
    """Gives MCP-Bench's six scores, each from 1 to 10. It is not told which arm made a run."""

    def __init__(self) -> None:
        super().__init__()
        self.score = dspy.Predict(ScoreRun)

    def forward(
        self, task: str, full_task: str, tools: str, calls: Sequence[StepRecord], answer: str
    ) -> dspy.Prediction:
        shown = prompt_characters() // len(ScoreRun.input_fields)
        steps = "\n".join(_describe(call)[: shown // len(calls)] for call in calls)
        return self.score(
            task=task[:shown],
            full_task=full_task[:shown],
            tools=tools[:shown],
            steps=steps or "none",
            answer=answer[:shown],
        )


def _describe(call: StepRecord) -> str:
    result = call.output if call.state == "done" else f"failed: {call.error}"
    return f"{call.number}. {call.tool} {json.dumps(call.args)} after {call.depends_on}: {result}"
