"""The judge of MCP-Bench runs. It is not told which arm made a run."""

import json
from collections.abc import Sequence

import dspy

from spin_dspy.data.runs import StepRecord
from spin_dspy.lm.embedded import is_embedded
from spin_dspy.signatures.bench_judge import ScoreRun

JUDGED = tuple(ScoreRun.output_fields)
# Characters of each input that the prompt holds.
SHOWN = 24_000
SHOWN_EMBEDDED = 1200


class BenchJudge(dspy.Module):
    """Returns the six scores, each from 1 to 10."""

    def __init__(self) -> None:
        super().__init__()
        self.score = dspy.Predict(ScoreRun)

    def forward(
        self, task: str, full_task: str, tools: str, calls: Sequence[StepRecord], answer: str
    ) -> dspy.Prediction:
        shown = SHOWN_EMBEDDED if is_embedded(dspy.settings.lm) else SHOWN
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
