"""What each module learns from, made of labelled runs."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import islice

import dspy

from spin_dspy.clipping import clip
from spin_dspy.data.prefixes import as_example, prefix_fields, prefix_row, to_plan_examples
from spin_dspy.data.runs import Run
from spin_dspy.lm.small import is_small
from spin_dspy.memory.store import Memory, logged_steps, open_memory
from spin_dspy.modules.prompted import Demo
from spin_dspy.modules.repairs import list_problems
from spin_dspy.modules.simulator import list_similar, nearest_outcome, recall
from spin_dspy.modules.starter import plan_demo, tight_steps, tightest_runs
from spin_dspy.optimizers.budget import in_turn, shuffled_by_scenario
from spin_dspy.optimizers.measures import needless_steps
from spin_dspy.plan.agents import ASSETOPSBENCH_AGENTS, Agent
from spin_dspy.plan.mend import mend
from spin_dspy.plan.problems import InvalidPlan
from spin_dspy.plan.steps import Plan
from spin_dspy.plan.text import render

MOST_EXAMPLES = 400
MOST_IN_POOL = 3000
MOST_SAVED_STEPS = 20_000  # of a memory that is saved in the program
RARE_AGENT = 0.005  # below this share of steps, a name is taken for a planner's slip
BRIEF_QUERY, BRIEF_STEP = 160, 120


def agents_of(runs: Sequence[Run], never_skip: Sequence[str] = ()) -> list[Agent]:
    """The agents that a program plans for unless it is told others. A draft may name any."""
    counts = Counter(step.agent for run in runs for step in run.steps if step.agent)
    names = {name for name, count in counts.items() if count >= RARE_AGENT * counts.total()}
    protected = {name.strip().casefold() for name in never_skip}
    names |= {name for name in counts if name.casefold() in protected}
    known = {agent.name for agent in ASSETOPSBENCH_AGENTS}
    others = [Agent(name) for name in sorted(names - known)]
    return [*ASSETOPSBENCH_AGENTS, *others] if names & known or not names else others


def fill_memory(runs: list[Run], url: str | None) -> tuple[Memory, str | None]:
    """In Postgres a memory is named by its content, so a later compile cannot change it."""
    steps = logged_steps(shuffled_by_scenario(runs))
    name = hashlib.sha256(b"".join(sorted(step.digest() for step in steps))).hexdigest()[:16]
    memory = open_memory(url, name)
    memory.add(steps if url else steps[:MOST_SAVED_STEPS])
    return memory, name if url and steps else None


def prefix_examples(
    runs: Sequence[Run], memory: Memory | None
) -> tuple[list[dspy.Example], list[Demo]]:
    """Examples for the optimizers, and the pool of nearest demos.

    They carry the nearest logged outcome, which costs no call, in place of a simulated one.
    """
    runs = shuffled_by_scenario(runs)
    # The last prefix teaches a capable critic when even a whole plan falls short.
    small_model = is_small()
    prefixes = ((run, k) for run in runs for k in range(1, len(run.steps) + (not small_model)))
    rows = [(run, prefix_row(run, kept)) for run, kept in islice(prefixes, MOST_IN_POOL)]

    def with_outcome(run: Run, row: Demo) -> Demo:
        similar = recall(memory, run.steps[row["kept"] - 1], run.scenario)
        return {**row, "outcome": nearest_outcome(similar)}

    # Stops and go-ons take turns, so that any first few are balanced.
    cuttable = [(run, row) for run, row in rows if row["kept"] < row["steps"]]
    sides = [
        [pair for pair in cuttable if pair[1]["can_answer_now"] is side] for side in (False, True)
    ]
    examples = [as_example(with_outcome(*pair)) for pair in in_turn(sides)[:MOST_EXAMPLES]]
    pool = [_brief(row) if small_model else with_outcome(run, row) for run, row in rows]
    distinct = {(d["query"], d["steps_so_far"], d["steps_to_come"]): d for d in pool}
    return examples, [*distinct.values()]


def telling_plans(runs: Sequence[Run]) -> list[Run]:
    """Plans of two steps or more that cover their query, with and without waste in turn."""
    telling = shuffled_by_scenario(run for run in runs if run.needed and len(run.steps) > 1)
    padded = [run for run in telling if needless_steps(run)]
    tight = [run for run in telling if not needless_steps(run)]
    return in_turn([padded, tight])


def goal_examples(runs: Sequence[Run]) -> tuple[list[dspy.Example], list[Demo]]:
    """The same for a critic of whole plans."""
    examples = to_plan_examples(telling_plans(runs)[:MOST_IN_POOL], inputs="steps")
    return examples[:MOST_EXAMPLES], [example.toDict() for example in examples]


def _brief(row: Demo) -> Demo:
    """Nearest demos are read anew on every call, so a slow model gets only what is by the cut."""
    return {
        **row,
        "query": clip(row["query"], BRIEF_QUERY),
        "steps_so_far": clip(row["steps_so_far"].split("\n")[-1], BRIEF_STEP),
        "steps_to_come": clip(row["steps_to_come"].split("\n")[0], BRIEF_STEP),
        "outcome": "",
    }


def planner_examples(runs: Sequence[Run], agents: list[Agent]) -> list[dspy.Example]:
    """Each scenario's query with its tightest logged plan."""
    return [
        dspy.Example(**plan_demo(run), agents=agents).with_inputs("query", "agents", "scenario")
        for run in _plannable(runs, agents)
    ]


def repair_examples(runs: Sequence[Run], agents: list[Agent]) -> list[dspy.Example]:
    """Tight plans with a fault put in, of the kinds that `mend` must leave to a model."""
    examples = []
    for index, run in enumerate(_plannable(runs, agents)):
        *earlier, last = tight_steps(run)
        faults: list[Demo] = [{"agent": "Plant Specialist"}, {"depends_on": [last.number + 2]}, {}]
        fault = faults[index % len(faults)]
        draft = render(Plan(steps=[*earlier, last.model_copy(update=fault)]))
        if not fault:
            draft = draft[: draft.rindex("#Agent")]  # cut off in mid-step
        try:
            mend(draft, agents)
        except InvalidPlan as invalid:
            faulty = {"draft": draft, "problems": list_problems(invalid.problems)}
            example = dspy.Example(**plan_demo(run), **faulty, agents=agents)
            examples.append(example.with_inputs("query", "agents", "scenario", *faulty))
    return examples


def _plannable(runs: Sequence[Run], agents: list[Agent]) -> list[Run]:
    names = {agent.name for agent in agents}
    fitting = [run for run in runs if all(step.agent in names for step in run.steps)]
    return shuffled_by_scenario(tightest_runs(fitting))[:MOST_IN_POOL]


def simulator_examples(runs: Sequence[Run], memory: Memory) -> list[dspy.Example]:
    """Executed steps with their logged output. The logged grade is the target for `status`."""
    executed = (
        (run, step)
        for run in shuffled_by_scenario(runs)
        for step in run.steps
        if step.state in ("done", "failed") and (step.error or step.output)
    )
    examples = []
    for run, step in islice(executed, MOST_EXAMPLES):
        fields = prefix_fields(run.query, run.steps, step.number)
        inputs = {
            "query": fields["query"],
            "steps_so_far": fields["steps_so_far"],
            "similar_steps": list_similar(recall(memory, step, run.scenario)),
            "scenario": run.scenario,
        }
        outcome = clip(step.error or step.output or "", BRIEF_QUERY)
        status = step.grade or ("not accomplished" if step.error else "accomplished")
        examples.append(dspy.Example(**inputs, outcome=outcome, status=status).with_inputs(*inputs))
    return examples
