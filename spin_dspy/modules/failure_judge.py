"""The judge that names a logged run's failure modes."""

from dataclasses import replace

import dspy

from spin_dspy.data.run_text import clipped, outputs_text, tasks_text
from spin_dspy.data.runs import Run
from spin_dspy.modules.judge import room_for
from spin_dspy.signatures.failure_modes import FindFailureModes


class FailureJudge(dspy.Module):
    """Sees neither the run's name nor its folder, so it is blind to the arm."""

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
            query=clipped(run.query, room // 2),
            tasks=tasks_text(replace(run, steps=steps), room // 2),
            outputs=outputs_text(run, room),
            config={"needed_fields": ["modes"]},
        )
        return dspy.Prediction(modes=sorted(set(reply.modes)), rationale=reply.rationale)
