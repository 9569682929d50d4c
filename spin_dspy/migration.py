"""Bringing the program files of earlier releases up to today's version. No file is rewritten."""

import logging
from typing import Any

from pydantic import BaseModel
from scipy.special import expit, logit

from spin_dspy.lm.identity import ModelIdentity
from spin_dspy.modules.critic import YES_AT_MOST
from spin_dspy.modules.prompted import PromptState
from spin_dspy.policy import Decider, Policy, uncalibrated_policies
from spin_dspy.scorers.gate import Gate

# Version 2 heeded a critic on a share of queries, by a threshold below this.
HEEDED_IN_PART = 1e-4

State = dict[str, Any]

logger = logging.getLogger(__name__)


class Rule1(BaseModel):
    """It stopped where a prefix's probability reached `threshold`."""

    threshold: float
    risk: float | None = None
    low: float = 0.0  # the gate's scores between which the critic was asked
    high: float = 0.0
    slope: float = 1.0  # these two rescaled the critic's log-odds
    shift: float = 0.0


class Rule2(BaseModel):
    decider: Decider = "critic"
    threshold: float = 0.5
    risk: float | None = None
    low: float = 0.0
    high: float = 0.0
    gate_threshold: float = 0.0  # for when the critic was not asked
    version1: Rule1 | None = None  # of a version 1 program that was saved again


class Origin2(BaseModel):
    model: ModelIdentity | None = None


def from_version_1(state: State) -> State:
    return {**state, "version": 2, "rule": {"version1": state.get("rule")}}


def from_version_2(state: State) -> State:
    """The linear gate of version 1 knows no safeguards, so it gives way to the shipped one."""
    rule, gate = Rule2.model_validate(state.get("rule")), state.get("gate")
    if gate and not (isinstance(gate, dict) and gate.get("kind") == "general"):
        logger.warning(
            "This program's linear gate can skip safeguards, so the shipped gate decides in its "
            "place, and promises no risk. Compile again."
        )
        gate = Gate.of().model_dump()
        cascade, alone = uncalibrated_policies(Gate.of().encoder.threshold)
        asked = rule.version1 and rule.version1.low < rule.version1.high
        policies = [cascade, alone] if asked else [alone]
    elif rule.version1:
        policies = [_prefix_critic_of(rule.version1)]
    else:
        policies = _policies_of(rule, bool(gate))
    critic, model = state.get("critic"), Origin2.model_validate(state.get("origin")).model
    if state.get("plan_critic") and isinstance(critic, dict):
        critic = _with_verdicts(PromptState.model_validate(critic))
    if state.get("plan_critic") or (model and model.api_base):
        # They were calibrated on a critic that listed goals, or that a server held to no schema.
        policies = [p.model_copy(update={"risk": None}) if p.asks_critic else p for p in policies]
    return {**state, "version": 3, "gate": gate, "policies": policies, "critic": critic}


def _with_verdicts(critic: PromptState) -> PromptState:
    """What a user wrote of the plan critic's goals now describes its verdicts."""
    if "goals" in critic.descriptions:
        critic.descriptions["verdicts"] = critic.descriptions.pop("goals")
    return critic


def _prefix_critic_of(rule: Rule1) -> Policy:
    """The same stops, but none on a critic's "no"."""
    if not 0 < rule.threshold < 1 or rule.slope <= 0:
        return Policy(decider="critic", threshold=0, risk=rule.risk)
    stops_from = expit((logit(rule.threshold) - rule.shift) / rule.slope)
    return Policy(decider="critic", threshold=YES_AT_MOST * (1 - stops_from), risk=rule.risk)


def _policies_of(rule: Rule2, has_gate: bool) -> list[Policy]:
    unsure = (rule.low, rule.high)
    own = Policy(decider=rule.decider, threshold=rule.threshold, unsure=unsure, risk=rule.risk)
    if rule.decider == "gate":
        return [own]
    others = [Policy(decider="gate", threshold=rule.gate_threshold)] if has_gate else []
    if rule.decider == "cascade" and rule.risk is None:
        return uncalibrated_policies(rule.gate_threshold)
    if rule.decider == "critic" and 0 < rule.threshold < HEEDED_IN_PART:
        logger.warning(
            "This program's critic was heeded on a share of queries, as it errs too often for "
            "the risk. It now decides none. Compile again."
        )
        return others or [own.model_copy(update={"threshold": 0})]
    return [own, *others]
