"""The judge of MCP-Bench runs. It is not told which arm made a run."""

import json
from collections.abc import Sequence

import dspy

from spin_dspy.data.runs import StepRecord
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.signatures.bench_judge import ScoreRun

JUDGED = tuple(ScoreRun.output_fields)


class BenchJudge(dspy.Module):
    """Returns the six scores, each from 1 to 10."""

    def __init__(self) -> None:
        super().__init__()
        self.score = dspy.Predict(ScoreRun)

    def forward(
        self, task: str, full_task: str, tools: str, calls: Sequence[StepRecord], answer: str
    ) -> dspy.Prediction:
        shown = capabilities().context_characters // len(ScoreRun.input_fields)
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
