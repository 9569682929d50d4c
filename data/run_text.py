"""A run's plan and outputs as short text, for a judge or a person to read."""

from spin_dspy.clipping import clip_middle
from spin_dspy.data.runs import Run, StepRecord


def tasks_text(run: Run, limit: int) -> str:
    """Number the tasks, in about `limit` characters at most."""
    each = _fair_share([step.task for step in run.steps], limit)
    return "\n".join(f"{step.number}. {clip_middle(step.task, each)}" for step in run.steps)


def outputs_text(run: Run, limit: int) -> str:
    """Number what the steps returned, with their logged grades."""
    results = [_result(step) for step in run.steps]
    each = _fair_share(results, limit)
    return "\n".join(
        f"{step.number}. {clip_middle(result, each)}"
        + (f" (logged grade of this step: {step.grade})" if step.grade else "")
        for step, result in zip(run.steps, results, strict=True)
    )


def _result(step: StepRecord) -> str:
    if step.error:
        return f"ERROR: {step.error}"
    return step.output or ("(no output)" if step.state == "done" else "(not run)")


def _fair_share(texts: list[str], limit: int) -> int:
    """The length to clip at, so that long texts get the room that short ones leave."""
    lengths = sorted(map(len, texts))
    for done, length in enumerate(lengths):
        share = limit // (len(lengths) - done)
        if length > share:
            return share
        limit -= length
    return max(lengths, default=0)
