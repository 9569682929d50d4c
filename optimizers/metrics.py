"""DSPy metrics. Each grades in evaluation, and passes or fails when given a bootstrapping trace."""

from collections.abc import Callable, Sequence
from typing import Any

import dspy
import numpy as np

from spin_dspy.lm.embeddings import embed
from spin_dspy.modules.repairs import list_problems
from spin_dspy.optimizers.measures import PREMATURE_PENALTY
from spin_dspy.plan.mend import mend
from spin_dspy.plan.problems import InvalidPlan
from spin_dspy.plan.steps import Step
from spin_dspy.plan.text import read_steps
from spin_dspy.plan.validate import validate

SAME_TASK = 0.6  # the cosine at which two tasks of one agent count as the same
MENDED_SHARE = 0.9  # of the score, for a plan that was valid only after mending
PASS_MARK = 0.7

Grader = Callable[[dspy.Example, dspy.Prediction], tuple[float, str]]


def grade_critic(example: dspy.Example, prediction: dspy.Prediction) -> tuple[float, str]:
    """`cut_score` for one prefix: a wrong stop costs far more than a missed one."""
    right = prediction.can_answer_now == example.can_answer_now
    if example.can_answer_now:
        score = 1 - (1 - prediction.probability) / PREMATURE_PENALTY
        mistake = "Missed stop: the steps so far cover the query, so the steps to come are waste."
    else:
        score = 1 - prediction.probability
        mistake = (
            "Premature stop, the worst mistake: the query asks for something that the steps so "
            f"far do not give. The steps that were dropped: {example.steps_to_come}"
        )
    return score, "Right." if right else mistake


def critic_metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> float:
    if trace is not None:
        return prediction.can_answer_now == example.can_answer_now
    return grade_critic(example, prediction)[0]


def valid_plan(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    """The validator as a metric. `example.agents` may be absent."""
    return validate(prediction.plan, example.get("agents")).ok


def missing_steps(steps: Sequence[Step], needed: Sequence[Step]) -> list[Step]:
    """The needed steps for which the plan has no like task of the same agent."""
    likeness = embed([step.task for step in needed]) @ embed([step.task for step in steps]).T
    same_agent = np.array([[step.agent == want.agent for step in steps] for want in needed])
    found = ((likeness >= SAME_TASK) & same_agent).any(axis=1)
    return [step for step, present in zip(needed, found, strict=True) if not present]


def plan_measures(example: dspy.Example, prediction: dspy.Prediction) -> dict[str, float]:
    """`covers` is an estimate: it matches tasks against the tightest logged plan's."""
    try:
        steps = mend(prediction.plan, example.agents).steps
    except InvalidPlan:
        return {"valid": 0.0, "valid_or_mendable": 0.0, "covers": 0.0}
    return {
        "valid": float(valid_plan(example, prediction)),
        "valid_or_mendable": 1.0,
        "covers": float(not missing_steps(steps, read_steps(example.plan))),
    }


def grade_plan(example: dspy.Example, prediction: dspy.Prediction) -> tuple[float, str]:
    """Valid, covering the query, and short. Validity alone would favour one trivial step."""
    try:
        steps = mend(prediction.plan, example.agents).steps
    except InvalidPlan as invalid:
        return 0.0, f"The plan is invalid:\n{list_problems(invalid.problems)}"
    needed = read_steps(example.plan)
    missing = missing_steps(steps, needed)
    valid = valid_plan(example, prediction)
    coverage = (1 - len(missing) / len(needed)) ** 2
    brevity = min(len(needed) / len(steps), 1) ** 0.5
    remarks = [f"It lacks this step for {step.agent}: {step.task}" for step in missing]
    remarks += [f"It has {len(steps)} steps where {len(needed)} would do."] * (brevity < 1)
    remarks += ["It breaks the format, and had to be mended."] * (not valid)
    return coverage * brevity * (1 if valid else MENDED_SHARE), " ".join(remarks) or "Right."


def simulator_measures(example: dspy.Example, prediction: dspy.Prediction) -> dict[str, float]:
    logged, predicted = embed([example.outcome, prediction.outcome])
    return {
        "status_right": float(prediction.status == example.status),
        "outcome_likeness": max(float(logged @ predicted), 0.0),
    }


def grade_simulator(example: dspy.Example, prediction: dspy.Prediction) -> tuple[float, str]:
    score = float(np.mean(list(simulator_measures(example, prediction).values())))
    return score, f"The step was really {example.status}, and returned: {example.outcome}"


def as_metric(grade: Grader) -> Callable[..., float]:
    def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> float:
        score = grade(example, prediction)[0]
        return score if trace is None else score >= PASS_MARK

    return metric


def with_feedback(grade: Grader) -> Callable[..., dspy.Prediction]:
    """The five-argument metric that GEPA needs, which also says in words what went wrong."""

    def metric(example: dspy.Example, prediction: dspy.Prediction, *_: Any) -> dspy.Prediction:
        score, feedback = grade(example, prediction)
        return dspy.Prediction(score=score, feedback=feedback)

    return metric
