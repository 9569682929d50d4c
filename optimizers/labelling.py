"""The work of `label`: what is left to do, its cost, doing it, and how well a judge agrees."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import dspy

from spin_dspy.clipping import clip_middle
from spin_dspy.data.outcomes import UNFILLED, VERSION, plan_hash, read_rows, step_in, steps_in
from spin_dspy.data.outcomes_writer import OutcomesWriter
from spin_dspy.data.readers.records import Record, Unreadable
from spin_dspy.data.runs import Label, Run
from spin_dspy.data.sheet import Proposal
from spin_dspy.errors import InputError, ModelError
from spin_dspy.lm.exchange import BadReply
from spin_dspy.lm.models import using
from spin_dspy.lm.small import is_small
from spin_dspy.modules.judge import GIVE_UP_AFTER, Inquiry, Judge, OutputReader
from spin_dspy.optimizers.budget import Estimate
from spin_dspy.optimizers.calls import map_with_progress
from spin_dspy.optimizers.evidence import grade_of, reasons_for
from spin_dspy.optimizers.settling import can_settle, estimate_of, settled_by_model
from spin_dspy.optimizers.table import cut_runs
from spin_dspy.program import Spin

logger = logging.getLogger(__name__)

COLUMNS = (
    *("run", "scenario", "steps", "covered_at", "answered_at", "sure", "labelled_by", "rationale"),
    *("checked_by", "checked_covered_at", "checked_answered_at", "plan_hash", "version"),
    *("needed", "goals", "unscored", "complete", "checked_needed", "reasons"),
)

ENOUGH_TO_TELL = 20  # runs, to call a judge unfit

_RATIONALE = 600  # characters kept


def most_useful_first(runs: Sequence[Run]) -> list[Run]:
    """Unlabelled before labelled, uncut before cut, and one run a scenario before a second.

    The risk that the data supports depends on the number of scenarios, not of runs.
    """
    seen = Counter(r.scenario for r in runs if r.needed and not (r.already_cut or _is_new(r)))
    ranked = []
    for run in sorted(_shuffled(runs), key=lambda run: (run.already_cut, grade_of(run) is False)):
        ranked.append(((not _is_new(run), run.already_cut, seen[run.scenario]), run))
        seen[run.scenario] += _is_new(run)
    return [run for _, run in sorted(ranked, key=lambda pair: pair[0])]


def _is_new(run: Run) -> bool:
    """Whether no file or log holds a label for the run."""
    return run.label is None or bool(run.label.reasons)


def _shuffled(runs: Sequence[Run]) -> list[Run]:
    """An order that is the same each time, so that a resumed job asks nothing twice."""
    return sorted(runs, key=lambda run: hashlib.sha256(ascii(run.name).encode()).digest())


def propose(spin: Spin, runs: Sequence[Run]) -> list[Proposal]:
    """Ask a program which steps each run needed: unlabelled runs first, the doubtful at the top.

    A safeguard looks just like waste, so a plan in which any step acts is proposed whole.
    No run is given a label. A gate that was calibrated on its own answers would promise anything.
    """
    proposals = []
    for run, selection in zip(runs, cut_runs(spin, runs).selections, strict=True):
        if selection.scores.abstained:
            proposals.append(Proposal(run, None, 1.0, reasons_for(run)))
            continue
        needed = frozenset(selection.lifted) if selection.question.acting else selection.needed
        # The chance, by the gate's own scores, that its weakest decision is wrong.
        doubt = max(1 - score if n in needed else score for n, score in selection.lifted.items())
        proposals.append(Proposal(run, needed, doubt, reasons_for(run)))
    return sorted(proposals, key=lambda each: (not _is_new(each.run), -each.doubt))


def open_outcomes(path: Path) -> OutcomesWriter:
    return OutcomesWriter(path, COLUMNS, needed=("labelled_by", "checked_by", "plan_hash"))


class Labelling:
    """One model's work on some runs, saved row by row so that it can stop and resume anywhere.

    The runs must have been read with the output among their outcomes files, and then given their
    evidence. The model settles what that left open, and judges the plans of ungraded runs. A run
    that had a label keeps it: the judge sees a sample of those only to measure its agreement, and
    its view of them goes in the `checked_` fields.
    """

    def __init__(self, runs: Sequence[Run], lm: dspy.BaseLM, output: OutcomesWriter) -> None:
        self.runs = runs
        self.lm = lm
        self.labelled = 0
        self.failed: list[Run] = []
        self._output = output
        self._judge = Judge()
        self._failures_in_a_row = 0
        self.too_long = {run.name for run in runs if not self._judge.can_read(run, lm)}
        self._judged = _earlier_verdicts(output.path, lm.model)

    def to_label(self) -> list[Run]:
        new = filter(_is_new, most_useful_first(self.runs))
        return [run for run in new if run.label or run.name not in self.too_long]

    def to_check(self, count: int) -> list[Run]:
        readable = [run for run in self._labelled_by_others() if run.name not in self.too_long]
        sample = _shuffled(readable)[:count]
        return [run for run in sample if _key(run) not in self._judged]

    def compared(self) -> list[tuple[Run, Label]]:
        """The runs that have both someone else's label and this judge's."""
        others = self._labelled_by_others()
        return [(run, self._judged[_key(run)]) for run in others if _key(run) in self._judged]

    def doubtful(self) -> list[Run]:
        """The runs whose label is unsure or undecided, and those that the judge could give none."""
        unjudged = self.too_long | {run.name for run in self.failed}
        return [
            run
            for run in most_useful_first(self.runs)
            if (run.unscored or not run.label.sure if run.label else run.name in unjudged)
        ]

    def estimate(self, runs: Iterable[Run]) -> Estimate:
        return estimate_of(call for run in runs for call in self._calls(run))

    def _calls(self, run: Run) -> list[Inquiry]:
        if run.label and run.label.reasons:
            return [OutputReader().call(run)] if can_settle(run, self.lm) else []
        return self._judge.calls(run, self.lm)

    def judge(self, runs: Sequence[Run], threads: int = 1) -> None:
        """Judge and save each run. Raises `ModelError` if the model is down or makes no sense."""
        self._output.add([])  # an unwritable file must show before a call is paid for
        with using(self.lm):
            threads = 1 if is_small(self.lm) else threads
            self.labelled += sum(map_with_progress(self._judge_one, runs, threads, "judging"))
        # A few runs that always fail must not block a judge that has worked on others.
        authors = (run.label.labelled_by or "" for run in self.runs if run.label)
        if self.failed and not (self._judged or any(self.lm.model in by for by in authors)):
            raise ModelError("the judge gives no usable reply")

    def _judge_one(self, run: Run) -> bool:
        """Return whether the run got its first row."""
        is_new, asks = _is_new(run), bool(self._calls(run))
        try:
            self._output.add([self._row(run)])
        except BadReply as error:
            logger.warning("%s was not judged: %s", run.name, error)
            self.failed.append(run)
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= GIVE_UP_AFTER:
                raise ModelError(f"the judge gives no usable reply: {error}") from error
            return False
        if asks:
            self._failures_in_a_row = 0
        return is_new

    def _row(self, run: Run) -> Record:
        if run.label and run.label.reasons:
            if can_settle(run, self.lm):
                run.label = settled_by_model(run)
            return row_of(run)
        verdict = self._judge(run=run)
        judged = self._judged[_key(run)] = verdict.label
        about: Record = {"rationale": clip_middle(verdict.rationale, _RATIONALE)}
        if run.label:
            about["checked_by"] = judged.labelled_by
            about["checked_covered_at"] = judged.covered_at
            about["checked_needed"] = sorted(judged.needed or ())
            about["checked_answered_at"] = judged.answered_at
        run.label = run.label or judged
        return row_of(run) | about

    def _labelled_by_others(self) -> list[Run]:
        return [
            run
            for run in self.runs
            if run.label and not run.label.from_evidence and run.label.labelled_by != self.lm.model
        ]


def _key(run: Run) -> tuple[str, str]:
    return run.name, plan_hash(run)


def row_of(run: Run) -> Record:
    """A labelled run as a row of an outcomes file."""
    label = run.label
    assert label
    row: Record = {
        "run": run.name,
        "scenario": run.scenario,
        "steps": len(run.steps),
        "covered_at": label.covered_at,
        "answered_at": label.answered_at if label.answer_judged else UNFILLED,
        "sure": label.sure,
        "labelled_by": label.labelled_by or "an existing label",
    }
    if label.needed or label.unscored:
        row |= {
            name: sorted(getattr(label, name) or ()) for name in ("needed", "goals", "unscored")
        }
        row["complete"] = label.complete
    if label.reasons:
        row["reasons"] = reasons_for(run)
    return row | {"plan_hash": plan_hash(run), "version": VERSION}


def _earlier_verdicts(path: Path, model: str) -> dict[tuple[str, str], Label]:
    verdicts = {}
    for line, row in read_rows(path) if path.exists() else ():
        if model in (row.get("labelled_by"), row.get("checked_by")):
            prefix = "checked_" if row.get("checked_by") == model else ""
            try:
                steps = step_in(row, f"{prefix}covered_at"), step_in(row, f"{prefix}answered_at")
                needed = steps_in(row, f"{prefix}needed") if steps[0] else None
            except Unreadable as error:
                raise InputError(f"{path}, line {line}: {error}") from error
            verdicts[str(row["run"]), str(row.get("plan_hash"))] = Label(*steps, needed=needed)
    return verdicts


@dataclass(frozen=True)
class Agreement:
    """Shares of runs with the same label, beside those of a judge that reads nothing."""

    runs: int
    covered_at: float
    whole_plan: float  # the agreement of "always the last step"
    too_early: float | None  # of runs that cover their query: the judge leaves out a needed step
    executed_runs: int
    answered_at: float | None
    never_answered: float | None  # the agreement of "always none"

    @property
    def unfit(self) -> bool:
        """No better than reading nothing. Where that is always right, a tie is no fault."""
        no_better = self.covered_at <= self.whole_plan
        return self.runs >= ENOUGH_TO_TELL and no_better and self.covered_at < 1


def agreement(pairs: Sequence[tuple[Run, Label]]) -> Agreement | None:
    """Compare each labelled run with the judge's label for it."""
    if not pairs:
        return None
    early = [_misses_a_step(run, judged) for run, judged in pairs if run.covered_at is not None]
    executed = [(run, judged) for run, judged in pairs if run.answer_judged]
    return Agreement(
        runs=len(pairs),
        covered_at=fmean(judged.covered_at == run.covered_at for run, judged in pairs),
        whole_plan=fmean(len(run.steps) == run.covered_at for run, _ in pairs),
        too_early=_share(early),
        executed_runs=len(executed),
        answered_at=_share([judged.answered_at == run.answered_at for run, judged in executed]),
        never_answered=_share([run.answered_at is None for run, _ in executed]),
    )


def _misses_a_step(run: Run, judged: Label) -> bool:
    """A label that gives only `covered_at` does not say that each step before it is needed."""
    if judged.covered_at is None or run.label is None:
        return False
    if run.label.needed and judged.needed:
        return not run.label.needed <= judged.needed
    return judged.covered_at < (run.covered_at or 0)


def _share(flags: list[bool]) -> float | None:
    return fmean(flags) if flags else None
