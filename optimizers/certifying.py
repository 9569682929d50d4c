"""Who may decide at the risk: the gate, the critic or their cascade, and why the others lost."""

import logging
from dataclasses import dataclass, field

from spin_dspy.data.context import with_context
from spin_dspy.data.runs import Run
from spin_dspy.data.splits import question_key
from spin_dspy.lm.usage import Meter
from spin_dspy.modules.prompted import Prompted
from spin_dspy.optimizers import budget
from spin_dspy.optimizers.adaptation import BY_GATE
from spin_dspy.optimizers.calibration import (
    calibrate,
    calibrating,
    can_certify,
    loss_rate,
    tighten,
    what_would_certify,
)
from spin_dspy.optimizers.evaluation import assured_gain
from spin_dspy.optimizers.measures import measure
from spin_dspy.optimizers.options import Options
from spin_dspy.optimizers.table import Cuts, ScoreTable
from spin_dspy.optimizers.variants import Variant
from spin_dspy.policy import CRITIC_AT_ITS_WORD, Policy
from spin_dspy.program import Spin
from spin_dspy.selection import CRITIC_THRESHOLD

CHANCE_AUC = 0.6  # a critic that ranks steps no better than this is not worth calibrating
BAND_TOPS = (0.5, 0.9, 0.99, 1.0)  # gate scores from which a cascade does not ask the critic
ROW_NAMES = {"gate": "gate alone", "critic": "{}, calibrated", "cascade": "gate + {}"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Certified:
    policies: tuple[Policy, ...]  # the best first
    shortfall: str = ""  # what would certify the critic, or anything at all, where it is not
    why_lost: dict[str, str] = field(default_factory=dict)  # by the name of a row


def row_name(policy: Policy, critic: str | None) -> str:
    return ROW_NAMES[policy.decider].format(critic)


def certify(
    program: Spin,
    best: Variant | None,
    table: ScoreTable,
    known: list[Run],
    options: Options,
    meter: Meter,
) -> Certified:
    """Calibrate each decider on the `known` runs, and rank those that hold at the risk."""
    runs, risk = calibrating(known), options.risk

    def cuts_by(policy: Policy, runs: list[Run]) -> Cuts:
        return table.cuts(program.replace(policies=(policy,)), runs)

    def calibrated(policy: Policy, runs: list[Run]) -> Policy:
        threshold = calibrate(runs, cuts_by(policy, runs).lifted, risk)
        if policy.decider == "critic":  # a step that it would keep is never skipped in its name
            threshold = min(threshold, CRITIC_THRESHOLD)
        return policy.model_copy(update={"threshold": threshold, "risk": risk})

    # What stands if no critic is certified. Too few scenarios can only make the gate stricter.
    fallback = Policy(decider="critic", threshold=0)
    if program.gate and can_certify(runs, risk):
        fallback = calibrated(BY_GATE, runs)
    elif program.gate:
        threshold = tighten(runs, cuts_by(BY_GATE, runs).lifted, program.gate.encoder.threshold)
        fallback = Policy(decider="gate", threshold=threshold)

    def without_critic(why: str, shortfall: str = "") -> Certified:
        return Certified((fallback,), shortfall, {best.name: why} if best else {})

    if not can_certify(runs, risk):
        shortfall = what_would_certify(runs, None, risk, options.hold_out)
        return without_critic("too few scenarios to calibrate it", shortfall)
    if not best or (program.gate and best.figures["validation_auc"] is None):
        return without_critic("the validation plans lack the labels to rank it by")
    if program.gate and best.figures["validation_auc"] <= CHANCE_AUC:
        return without_critic("ranked the validation steps little better than chance")
    runs = budget.affordable([program], outside_demos(best, runs), meter, budget.CALIBRATION_SHARE)
    if not can_certify(runs, risk):
        shortfall = "Too few calls were left to calibrate it: raise --max-calls."
        return without_critic("too few calls were left to calibrate it", shortfall)

    logger.info("Calibrating %s on %d plans", best.name, len(runs))
    alone, word = calibrated(CRITIC_AT_ITS_WORD, runs), cuts_by(CRITIC_AT_ITS_WORD, runs)
    shortfall = what_would_certify(runs, word.kept, risk, options.hold_out)
    policies = [alone] if alone.threshold else []

    def gain(policy: Policy) -> float:
        return assured_gain(cuts_by(policy, runs), cuts_by(fallback, runs), options.call_price)

    if program.gate:
        bands = [(low, top) for top in BAND_TOPS for low in (0, fallback.threshold)]
        cascades = (Policy(decider="cascade", threshold=1, unsure=band) for band in bands)
        cascade = max((calibrated(each, runs) for each in cascades), key=gain)
        policies = sorted([fallback, *policies, cascade], key=gain, reverse=True)

    why_lost = {best.name: _why_not_its_word(word, risk)}
    for loser in policies[1:]:
        why = _why_it_lost(cuts_by(loser, runs), cuts_by(policies[0], runs))
        why_lost[row_name(loser, best.name)] = why
    return Certified(tuple(policies) or (fallback,), "" if alone.threshold else shortfall, why_lost)


def _why_not_its_word(cuts: Cuts, risk: float) -> str:
    rate = loss_rate(cuts.runs, cuts.kept)
    lost = f"lost a needed step in {rate:.1%} of {len(cuts.runs)} calibration plans"
    if rate > risk:
        return f"{lost}, above your {100 * risk:g}%"
    return f"{lost}; it decides only as far as calibration certifies"


def _why_it_lost(loser: Cuts, winner: Cuts) -> str:
    own, best = (measure(each.runs, each.kept).waste_removed or 0 for each in (loser, winner))
    removed = f"removed {own:.0%} of the waste in {len(loser.runs)} calibration plans"
    if own < best:
        return f"{removed}, against the winner's {best:.0%}"
    return f"{removed}: no clear gain on the winner's {best:.0%}, given its calls and its losses"


def outside_demos(best: Variant, runs: list[Run]) -> list[Run]:
    """Our critics hide the demos of a run, if those name their scenario. Others stay in view."""
    can_hide = isinstance(best.module, Prompted)
    shown = {
        question_key(str(demo.get("query")))
        for predictor in best.module.predictors()
        for demo in predictor.demos
        if not (can_hide and demo.get("scenario"))
    }
    seen = {r.scenario for r in runs if question_key(with_context(r.query, r.context)) in shown}
    return [run for run in runs if run.scenario not in seen]
