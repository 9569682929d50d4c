"""The plan critic: keep or skip, for each step. One call judges a whole plan."""

import copy
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import dspy
from pydantic import TypeAdapter, ValidationError

from spin_dspy.clipping import clip
from spin_dspy.data.context import with_context
from spin_dspy.data.prefixes import NO_STEPS, as_planned
from spin_dspy.errors import ModelError
from spin_dspy.lm.confidence import LOGPROB_OPTIONS, NoLogprobs, probability_of
from spin_dspy.lm.exchange import BadReply
from spin_dspy.lm.small import prompt_characters
from spin_dspy.modules.critic import NO_VERDICT
from spin_dspy.modules.prompted import Demo, Prompted
from spin_dspy.modules.simulator import Simulation
from spin_dspy.plan.steps import NO_TOOL, Step
from spin_dspy.selection import CRITIC_THRESHOLD, Outputs, Question, Scores, lift, reaching
from spin_dspy.signatures.stopping import JudgeSteps

KEEP, SKIP = WORDS = ("keep", "skip")
SKIP_AT_MOST = math.nextafter(CRITIC_THRESHOLD, 0)
GONE_FIELDS = ("Rationale:", "Goals:")
_GOALS = TypeAdapter(list[int])
# A line of `list_steps`: the step's number, and the numbers of the steps that it needs.
_LISTED_STEP = re.compile(r"^(\d+)\. (?:.*? \| needs: (\d+(?:, \d+)*))?", re.MULTILINE)


def list_steps(steps: Sequence[Step | dict[str, Any] | str] | str) -> str:
    if isinstance(steps, str):
        return steps
    return "\n".join(map(_line, numbered_steps(steps)))


def numbered_steps(steps: Sequence[Step | dict[str, Any] | str]) -> list[Step]:
    """The steps of an example, which may be dicts, as after saving, or bare tasks."""
    rows = ({"task": given} if isinstance(given, str) else dict(given) for given in steps)
    return [Step(**{"number": number, "agent": "", **row}) for number, row in enumerate(rows, 1)]


def _line(step: Step) -> str:
    """Without the expected output, which mostly restates the task at half as many tokens again."""
    notes = []
    if step.agent and not step.task.startswith(step.agent):
        notes.append(f"agent: {step.agent}")
    if step.tool and step.tool != NO_TOOL:
        notes.append(f"calls: {step.tool} {json.dumps(step.args or {}, default=str)}")
    if step.depends_on:
        notes.append(f"needs: {', '.join(map(str, step.depends_on))}")
    return f"{step.number}. {_one_line(' | '.join([step.task, *notes]))}"


def _one_line(text: str) -> str:
    return clip(text, len(text))


def goals_of(reply: object, steps: Sequence[Step]) -> set[int]:
    """The step numbers in a critic's reply. Where `steps` are given, each must be one of them."""
    given = getattr(reply, "goals", None)
    if isinstance(given, list) and not given:
        raise ModelError("it keeps none of the plan's steps")
    try:
        goals = set(_GOALS.validate_python(given))
    except ValidationError:
        goals = set()
    has_truth_values = isinstance(given, list | tuple) and any(isinstance(n, bool) for n in given)
    is_in_plan = not steps or goals <= {step.number for step in steps}
    if not goals or has_truth_values or not is_in_plan:
        raise ModelError(f"`goals` must list some of the plan's step numbers, not {given!r:.80}")
    return goals


def scores_from(reply: object, steps: Sequence[Step]) -> Scores:
    """A goal scores 1 and another step 0, or its probability. Raises `ModelError` with no goal."""
    goals, chances = goals_of(reply, steps), getattr(reply, "keep_probabilities", {})
    is_goal = [float(step.number in goals) for step in steps]
    needed = [chances.get(step.number, float(step.number in goals)) for step in steps]
    rationale = getattr(reply, "rationale", None) or f"it keeps steps {sorted(goals)}"
    return Scores(needed, "critic", str(rationale), critic_needs=reaching(lift(steps, is_goal), 1))


def _verdicts_from(goals: Sequence[int], listed: str) -> dict[int, str]:
    """For a demo that names its goals: they are kept, with all that they need."""
    kept, lines = set(goals), _LISTED_STEP.findall(listed)
    for number, needs in reversed(lines):
        if int(number) in kept and needs:
            kept.update(map(int, needs.split(", ")))
    return {int(number): KEEP if int(number) in kept else SKIP for number, _ in lines}


def _exactly(numbers: Sequence[int]) -> dict[str, Any]:
    """The JSON Schema of one verdict for each of these steps."""
    verdicts = {str(number): {"type": "string", "enum": list(WORDS)} for number in numbers}
    return {
        "type": "object",
        "properties": verdicts,
        "required": list(verdicts),
        "additionalProperties": False,
    }


class PlanCritic(Prompted):
    """Gives `verdicts`, "keep" or "skip" by step number, and lists the kept steps as `goals`.

    `keep_probabilities` has the probability of each "keep", or 1 and 0 where the model gives no
    log-probabilities. Given a prefix in place of `steps`, it also says `can_answer_now`.

    Args:
        logprobs: True if its threshold was set on probabilities, which it then cannot do without.
            False if it is not to ask for them. By default it takes them where the model has them.

    Example:
        PlanCritic()(query="How many orders?", steps=["Count them", "Plot them"]).verdicts
    """

    SHOWN = frozenset({"steps"})

    def __init__(self, logprobs: bool | None = None) -> None:
        super().__init__(JudgeSteps)
        self.logprobs = logprobs

    def score_steps(
        self, question: Question, simulate: Simulation, outputs: Outputs = ()
    ) -> Scores:
        """Ask once for all the verdicts. Real outputs do not change them."""
        steps = as_planned(question.steps)
        try:
            outcomes = {step.number: simulate(question, kept) for kept, step in enumerate(steps, 1)}
            reply = self(
                query=with_context(question.query, question.context),
                steps=steps,
                predictions="\n".join(f"{n}. {text}" for n, text in outcomes.items() if text),
                scenario=question.scenario,
            )
            return scores_from(reply, steps)
        except ModelError as error:
            return Scores.keep_all(steps, "failure", f"{NO_VERDICT}{error}")

    def forward(
        self,
        query: str,
        steps: Sequence[Step] | str = "",
        predictions: str = "",
        scenario: str | None = None,
        **prefix: str,
    ) -> dspy.Prediction:
        so_far, to_come = prefix.get("steps_so_far", ""), prefix.get("steps_to_come", NO_STEPS)
        listed = list_steps(steps) or (so_far if to_come == NO_STEPS else f"{so_far}\n{to_come}")
        inputs = {"query": _one_line(query), "steps": listed, "predictions": predictions}
        # Clipping could hide the very request that a step is there for.
        if sum(map(len, inputs.values())) > (most := prompt_characters()):
            raise ModelError(f"the critic reads at most {most:,} characters of a query and plan")
        numbers = [int(number) for number, _ in _LISTED_STEP.findall(listed)]
        demos = self.demos_for(inputs, scenario)
        reply = self.predict(demos=demos, config=self._config(numbers), **inputs)
        if numbers and reply.verdicts.keys() != set(numbers):
            raise BadReply(f"it judged the steps {list(reply.verdicts)!s:.80}, not {numbers}")
        goals = sorted(number for number, word in reply.verdicts.items() if word == KEEP)
        answer = dspy.Prediction(
            verdicts=reply.verdicts,
            keep_probabilities={n: self._keep_probability(reply, n) for n in reply.verdicts},
            goals=goals,
            rationale=str(reply.get("reasoning") or f"it keeps steps {goals}"),
        )
        if so_far:
            kept = int(so_far.split("\n")[-1].partition(".")[0])
            answer.can_answer_now = bool(goals) and max(goals) <= kept
            answer.probability = float(answer.can_answer_now)
        return answer

    def load_state(self, state: dict[str, Any], **options: Any) -> None:
        """DSPy matches saved fields by position, and its older files end on two that are gone."""
        state = copy.deepcopy(state)
        for name, _ in self.named_predictors():
            signature = state[name]["signature"]
            signature["fields"] = [f for f in signature["fields"] if f["prefix"] not in GONE_FIELDS]
        super().load_state(state, **options)

    def _config(self, numbers: Sequence[int]) -> dict[str, Any]:
        config: dict[str, Any] = {}
        if numbers:
            config["field_schemas"] = {"verdicts": _exactly(numbers)}
        lm = self.predictor.lm or dspy.settings.lm
        if self.logprobs or (self.logprobs is None and lm and "logprobs" in lm.supported_params):
            config |= LOGPROB_OPTIONS
        return config

    def _keep_probability(self, reply: dspy.Prediction, number: int) -> float:
        """It is on the verdict's side of a half, also where the model was sampled."""
        word = reply.verdicts[number]
        probability = probability_of(reply, number, word, WORDS)
        if probability is None:
            if self.logprobs:
                raise NoLogprobs()
            return float(word == KEEP)
        if word == KEEP:
            return max(probability, CRITIC_THRESHOLD)
        return min(probability, SKIP_AT_MOST)

    def _saved(self, demo: Any) -> Demo:
        """An example, or a demo that an earlier release saved, has `needed` or `goals` instead."""
        saved = super()._saved(demo)
        if not isinstance(saved.get("steps"), Sequence):
            return saved
        saved = {"predictions": "", **saved, "steps": list_steps(saved["steps"])}
        saved |= {name: demo[name] for name in ("goals", "rationale") if demo.get(name)}
        goals = demo.get("needed") or demo.get("goals")
        if verdicts := saved.get("verdicts") or (goals and _verdicts_from(goals, saved["steps"])):
            saved["verdicts"] = {str(number): word for number, word in verdicts.items()}
        return saved
