"""The real embedded model."""

import dspy
import pytest

import spin_dspy
from spin_dspy.lm.embedded.engine import _decoder
from spin_dspy.lm.models import choose_model, using
from spin_dspy.modules.critic import Critic

pytestmark = pytest.mark.slow

PREFIX = {
    "query": "How hot was the kiln in May?",
    "steps_so_far": "1. Fetch the kiln's temperature for May",
    "steps_to_come": "2. Plot a chart",
}


def test_it_still_knows_things_after_quantizing():
    with using(choose_model()):
        reply = dspy.Predict("question -> city")(question="What is the capital of Japan?")
    assert "Tokyo" in reply.city


def test_the_critic_gives_well_formed_fields_and_a_probability():
    with using(choose_model()):
        verdict = Critic(logprobs=True)(**PREFIX)
    assert verdict.can_answer_now == (verdict.probability > 0.5)
    assert 0 < verdict.probability < 1
    assert verdict.rationale


def test_a_reused_prefix_gives_the_very_same_probability():
    critic = Critic(logprobs=True)
    critic.explain = False
    _decoder().recent.clear()
    with using(choose_model()):
        cold = critic(**PREFIX).probability
        critic(**{**PREFIX, "steps_to_come": "2. Open a work order"})
        with dspy.track_usage() as usage:
            assert critic(**PREFIX).probability == cold
    (tokens,) = usage.get_total_tokens().values()
    assert tokens["prompt_tokens_details"]["cached_tokens"] > 0.8 * tokens["prompt_tokens"]


def test_it_plans_from_nothing_for_agents_with_odd_names():
    agents = ["Logs (v2.1)", "A+B | C"]
    assert spin_dspy.validate(
        spin_dspy.load()(query=PREFIX["query"], agents=agents).text, agents
    ).ok


def test_a_prompt_past_the_context_is_a_clear_error():
    with using(choose_model()), pytest.raises(spin_dspy.ModelError, match="too long"):
        dspy.Predict("text -> summary")(text="kiln 7 " * 5000)
