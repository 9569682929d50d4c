"""DSPy's own optimizers on the modules that write text, after a plain `dspy.configure`."""

import dspy
import pytest

import spin_dspy
from spin_dspy.metrics import valid_plan
from support.critics import plan_text
from support.models import ScriptedEngine, scripted

pytestmark = pytest.mark.slow

ADVICE = "Use the CRM."
INPUTS = {
    "planner": {"agents": ["CRM"]},
    "repair": {"agents": ["CRM"], "draft": "#Task1: Look", "problems": "It names no agent."},
    "simulator": {"steps_so_far": "1. Look", "similar_steps": "none"},
}


class NeedsTeaching(ScriptedEngine):
    """Right about even customers, and about the others only once it has been given advice."""

    def complete(self, request):
        def script(inputs, names):
            right = ADVICE in request.system or inputs.get("query", "0")[-1] in "02468"
            agent = "CRM" if right else "Nobody"
            fields = {"plan": plan_text(("Look", agent)), "outcome": agent}
            fields["status"] = "accomplished"
            return {name: fields.get(name, ADVICE) for name in names}

        return ScriptedEngine(script).complete(request)


def names_the_crm(example, prediction, *_, **__):
    return prediction.outcome == "CRM"


@pytest.mark.parametrize("name", INPUTS)
def test_evaluate_bootstrap_mipro_and_gepa(name):
    spin, metric = spin_dspy.Spin(), names_the_crm if name == "simulator" else valid_plan
    student, inputs = getattr(spin, name), INPUTS[name]
    examples = [
        dspy.Example(query=f"Find customer {n}", **inputs).with_inputs("query", *inputs)
        for n in range(6)
    ]
    sets = {"trainset": examples, "valset": examples}
    evaluate = dspy.Evaluate(devset=examples, metric=metric, num_threads=2)
    lm = scripted(None).copy(engine=NeedsTeaching(None))
    with dspy.context(lm=lm):
        assert evaluate(student).score == 50
        bootstrapped = dspy.BootstrapFewShot(metric).compile(student, trainset=examples)
        assert len(bootstrapped.state().demos) == 3
        mipro = dspy.MIPROv2(metric, auto=None, num_candidates=2)
        assert mipro.compile(student, **sets, num_trials=3, minibatch=False).score == 100
        tuned = dspy.GEPA(metric, max_metric_calls=24, reflection_lm=lm).compile(student, **sets)
        setattr(spin, name, tuned)
        spin.save("spin.json")
        assert evaluate(getattr(spin_dspy.load("spin.json"), name)).score == 100
