"""Asking a judge for the failure modes that a labels file lacks."""

import logging

import dspy

from spin_dspy.analysis.arms import Arms
from spin_dspy.analysis.failure_modes import ModeLabels, on_shared_scenarios
from spin_dspy.lm.exchange import BadReply
from spin_dspy.lm.models import using
from spin_dspy.lm.small import is_small
from spin_dspy.modules.judge import GIVE_UP_AFTER, FailureJudge

logger = logging.getLogger(__name__)


def label_failure_modes(arms: Arms, labels: ModeLabels, lm: dspy.BaseLM) -> None:
    """Label the shared scenarios' runs. Each label is saved at once, so a rerun resumes."""
    if is_small(lm):
        logger.warning("the embedded model is not fit to judge failure modes: use a stronger --lm")
    runs = [run for arm in on_shared_scenarios(arms).values() for run in arm if not labels.of(run)]
    # A scenario counts only once every arm has it, so an interrupted job should leave whole ones.
    runs.sort(key=lambda run: run.scenario)
    logger.info("%d runs to judge, with one model call each", len(runs))
    judge, unusable = FailureJudge(), 0
    for count, run in enumerate(runs, 1):
        try:
            with using(lm):
                verdict = judge(run=run)
        except BadReply as error:
            unusable += 1
            if unusable == GIVE_UP_AFTER:
                raise
            logger.warning("%s is left unlabelled: %s", run.name, error)
            continue
        unusable = 0
        labels.add(run, verdict.modes, lm.model, verdict.rationale)
        logger.info("judged %d of %d: %s", count, len(runs), run.name)
