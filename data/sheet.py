"""The sheet: a CSV of runs for a person to label, which reads back as an outcomes file."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from spin_dspy.clipping import clip_middle
from spin_dspy.data.outcomes import UNFILLED, VERSION, plan_hash, read_rows
from spin_dspy.data.outcomes_writer import OutcomesWriter
from spin_dspy.data.readers.records import Record
from spin_dspy.data.run_text import outputs_text, tasks_text
from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError

COLUMNS = (
    *("run", "query", "plan", "needed", "unscored", "reasons", "doubt"),
    *("covered_at", "expected", "outputs", "answered_at"),
    *("suggested", "labelled_by", "steps", "plan_hash", "version", "instructions"),
)
INSTRUCTIONS = (
    "Under `needed`, list the steps whose result or action the user wants, in this turn or an "
    "earlier one, and the steps that those depend on. Also list their safeguards, which are needed "
    "though nobody asks for them: a precaution, an approval, a check after an action, an undo or "
    "release, a save, a required record. Correct the proposal, and delete the ? to confirm: a row "
    "that still has it is no label. Write none if even the whole plan would not answer. A "
    "row with no ? is a label already, from the evidence under `reasons`. Its `unscored` steps are "
    "undecided: delete one there if it is needed, and under `needed` too if it is not."
)
CELL = 12_000  # characters before numbering; a spreadsheet's cell holds 32,767
CONVERSATION = 30_000


class Proposal(NamedTuple):
    """The steps that seem needed, or `None` if the gate would not judge the run."""

    run: Run
    needed: frozenset[int] | None
    doubt: float  # from 0 to 1
    reasons: Sequence[str] = ()  # for a label from evidence


class Sheet:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != ".csv":
            raise InputError(f"{path}: the name of a sheet to fill in must end in .csv")
        self.path = path
        self._writer = OutcomesWriter(path, COLUMNS, needed=("plan",))

    def lacking(self, runs: Iterable[Run]) -> list[Run]:
        rows = read_rows(self.path) if self.path.exists() else ()
        listed = {(row.get("run"), row.get("plan_hash") or None) for _, row in rows}
        return [
            run
            for run in runs
            if (run.name, plan_hash(run)) not in listed and (run.name, None) not in listed
        ]

    def add(self, proposals: Iterable[Proposal]) -> None:
        rows = [_row(proposal) for proposal in proposals]
        if rows:
            rows[0]["instructions"] = INSTRUCTIONS
        self._writer.add(rows)


def _row(proposal: Proposal) -> Record:
    run = proposal.run
    row: Record = {
        "run": run.name,
        "query": _conversation(run),
        "plan": tasks_text(run, CELL),
        # The mark keeps a proposal from being read as a label, whatever happens to the other
        # columns. Spaces part the numbers, since a spreadsheet takes 1,2 or 1-2 for something else.
        "needed": f"{UNFILLED} {_listed(proposal.needed or ())}".strip(),
        "reasons": "\n".join(proposal.reasons)[:CELL],
        "doubt": round(proposal.doubt * 100),
        # Not left empty, which would read as "never" if the sheet's other columns were deleted.
        "covered_at": UNFILLED,
        "expected": clip_middle(run.expected or "", CELL),
        "outputs": outputs_text(run, CELL) if run.executed else "",
        "suggested": _suggestion(run),
        "steps": len(run.steps),
        "plan_hash": plan_hash(run),
        "version": VERSION,
    }
    # A failed run's label decides nothing, so there a person starts from the gate's proposal.
    if proposal.reasons and run.label and run.needed:
        # Undecided steps stand in both columns, so that deleting `unscored` makes none needless.
        row["needed"], row["unscored"] = _listed(run.needed | run.unscored), _listed(run.unscored)
        row["labelled_by"] = run.label.labelled_by
    return row


def _conversation(run: Run) -> str:
    """The query under its earlier turns. A cut could hide a request, so it is never silent."""
    text = f"{run.context}\nUser (the query): {run.query}" if run.context else run.query
    if len(text) <= CONVERSATION:
        return text
    return f"TOO LONG TO SHOW WHOLE: read it in the log.\n{clip_middle(text, CONVERSATION)}"


def _suggestion(run: Run) -> str:
    if run.label is None or run.label.reasons:
        return ""
    answered = f", answered_at {run.answered_at or 'none'}" if run.answer_judged else ""
    if run.label.needed and run.needed:
        unscored = f", unscored {_listed(run.unscored)}" if run.unscored else ""
        return f"needed {_listed(run.needed)}{unscored}{answered}"
    return f"covered_at {run.covered_at or 'none'}{answered}"


def _listed(numbers: Iterable[int]) -> str:
    return " ".join(map(str, sorted(numbers)))
