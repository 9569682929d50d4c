"""Programs that earlier releases compiled on the synthetic sample open with all they learned.

Commit bb0089f wrote the files in v1/, and commit 0749418 those in v2/. They are never made again.
"""

import gzip
import json
from pathlib import Path

import pytest

import spin_dspy
from spin_dspy.data.splits import split
from spin_dspy.lm.models import using
from spin_dspy.lm.usage import metered
from spin_dspy.memory.store import open_memory
from spin_dspy.optimizers.critics import critic_variants
from spin_dspy.optimizers.options import Options
from spin_dspy.scorers.gate import Gate
from support.critics import answering, sample_runs
from support.models import scripted
from support.released import RELEASED, SHIPPED_V1, V1, cut_of, echo_model, stored_runs

LINEAR = ["v1/gated", "v1/band", "v1/settings", "v1/shipped", "v2/band-saved-again"]
NO_GATE = ["v1/no-gate", "v1/paper", "v2/critic", "v2/no-gate-saved-again"]
GENERAL = ["v2/shipped", "v2/gated", "v2/cascade"]
LEARNED = ("origin", "settings", "agents", "planner", "repair", "simulator", "critic", "memory")
SHIPPED_THRESHOLD = Gate.of().encoder.threshold


def rows(name):
    return [json.loads(line) for line in (V1 / name).read_text().splitlines()]


def program_file(name):
    if name == "v1/shipped":
        return SHIPPED_V1
    path = Path("released.json")
    path.write_bytes(gzip.decompress((RELEASED / f"{name}.json.gz").read_bytes()))
    return path


def load(name, **options):
    return spin_dspy.load(program_file(name), echo_model(), **options)


def assert_holds(new, old):
    """Today's file may have more keys, and has every value."""
    if isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    elif isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    else:
        assert new == old


def cuts_of(spin):
    spin = spin.with_settings(cut_plans_that_act=True)
    return [cut_of(spin, run) for run in stored_runs()]


@pytest.mark.parametrize("name", [*LINEAR, *NO_GATE, *GENERAL, "v2/in-part"])
def test_settings_instructions_demos_and_memory_carry_over_and_the_file_is_left_alone(name):
    written = (path := program_file(name)).read_bytes()
    spin_dspy.load(path).save("again.json")
    before, after = json.loads(written), spin_dspy.load("again.json").dump_state()
    if before.get("plan_critic"):
        del before["critic"]["signature"]  # it gives verdicts now, where it gave goals
    for part in LEARNED:
        assert_holds(after[part], before[part])
    assert path.read_bytes() == written


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_gate_gives_way_to_the_shipped_one(name, caplog):
    spin = load(name)
    assert "linear gate can skip safeguards" in caplog.text
    assert spin.gate == Gate.of()
    assert (spin.policy.threshold, spin.policy.risk) == (SHIPPED_THRESHOLD, None)


@pytest.mark.parametrize(
    ("name", "threshold"),
    [("v2/shipped", 0.007), ("v2/gated", SHIPPED_THRESHOLD), ("v2/cascade", SHIPPED_THRESHOLD)],
)
def test_on_new_weights_the_more_cautious_threshold_stands(name, threshold, caplog):
    spin = load(name)
    assert "Compile it again" in caplog.text
    assert spin.gate == Gate.of()
    assert {(policy.threshold, policy.risk) for policy in spin.policies} == {(threshold, None)}


def test_a_plan_critic_that_listed_goals_still_cuts_but_promises_no_risk(caplog):
    spin = spin_dspy.load(program_file("v2/critic"), scripted(answering(lambda inputs: [1])))
    assert "compile it again" in caplog.text
    assert (spin.policy.decider, spin.policy.risk) == ("critic", None)
    with metered() as meter:
        assert spin(query="How hot is it?", draft=["Read the heat", "Plot it"]).kept == [
            "Read the heat"
        ]
    demos = [turn["content"] for turn in meter.last_exchange[0] if turn["role"] == "assistant"]
    assert demos and all('"1": "keep"' in demo for demo in demos)


@pytest.mark.parametrize("name", [name for name in NO_GATE if name != "v2/critic"])
def test_a_program_with_no_gate_keeps_its_risk_and_gives_no_warning(name, caplog):
    assert load(name).policy.risk == (None if name == "v1/paper" else 0.15)
    assert not caplog.text


def test_a_prefix_critic_that_was_calibrated_on_a_servers_free_text_promises_no_risk():
    path = program_file("v1/no-gate")
    state = json.loads(path.read_text())
    state["origin"]["model"] = {"name": "hosted_vllm/own", "api_base": "http://127.0.0.1:8000/v1"}
    path.write_text(json.dumps(state))
    served = spin_dspy.load(path, echo_model()).policy
    assert served == load("v1/no-gate").policy.model_copy(update={"risk": None})


def test_compiling_again_replaces_our_earlier_prompt_which_dropped_safeguards():
    base = load("v2/shipped")
    options = Options(scripted(answering(lambda inputs: [1])), optimizers=("plan",), base=base)
    with using(options.lm):
        [variant] = critic_variants(split(sample_runs()), options)
    assert "safeguard" in variant.module.instructions
    assert "safeguard" not in base.critic.instructions


def test_a_critic_that_was_heeded_on_a_share_of_queries_decides_none(caplog):
    assert not load("v2/in-part").policy.asks_critic
    assert "Compile again" in caplog.text


def test_the_papers_loop_makes_the_same_cuts_and_verdicts():
    [recorded] = (row["cuts"] for row in rows("cuts.jsonl") if row["program"] == "paper")
    assert cuts_of(load("v1/paper")) == recorded


@pytest.mark.parametrize("name", ["v1/no-gate", "v2/no-gate-saved-again"])
def test_a_prefix_critic_stops_where_it_did_unless_it_had_passed_over_an_unsure_yes(name):
    [recorded] = (row["cuts"] for row in rows("cuts.jsonl") if row["program"] == "no-gate")
    for new, old in zip(cuts_of(load(name)), recorded, strict=True):
        passed_over = any(v["can_answer_now"] and not v["stop"] for v in old["verdicts"])
        assert new["skipped"] == ([] if passed_over else old["skipped"])
    assert any(old["skipped"] for old in recorded)


def test_a_postgres_memory_opens_whole_and_serves_its_program(database_url):
    import psycopg

    with psycopg.connect(database_url) as connection:
        connection.execute(gzip.decompress((V1 / "memory.sql.gz").read_bytes()))
    [expected] = rows("memory.json")
    memory, first = open_memory(database_url, "dairy"), stored_runs()[0]["steps"][0]
    assert len(memory) == len(expected["nearest"])
    nearest = memory.nearest(first["task"], first["agent"], k=len(memory))
    found = [[step.task, step.agent, step.outcome, step.status, step.scenario] for step in nearest]
    assert found == expected["nearest"]
    assert cuts_of(load("v1/postgres", memory=database_url)) == expected["cuts"]
