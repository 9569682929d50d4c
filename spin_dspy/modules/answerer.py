"""What a run says to its user: a question about what the query lacks, or the answer."""

import logging
import re
from collections.abc import Mapping, Sequence

import dspy

from spin_dspy.clipping import clip_with_note
from spin_dspy.data.runs import StepRecord
from spin_dspy.errors import ModelError
from spin_dspy.lm.small import is_small
from spin_dspy.modules.catalogue import describe
from spin_dspy.modules.misses import looks_like_a_miss
from spin_dspy.plan.agents import Agent
from spin_dspy.signatures.running import Clarify, WriteAnswer

logger = logging.getLogger(__name__)

NO_ANSWER = "No answer was found."
NO_WHOLE_ANSWER = "No complete answer was found."
RESULTS_SHOWN = 24_000  # characters of outputs that the prompt holds
QUOTE_LENGTH = 1000
_CITATION = re.compile(r" ?\[step (\d{1,9})\]", re.IGNORECASE)


def question_about(query: str, agents: Sequence[Agent]) -> str:
    """What the user must be asked before the query can be planned. Empty if nothing."""
    try:
        verdict = dspy.Predict(Clarify)(agents=describe(agents, query), query=query)
    except ModelError as error:
        logger.warning("the query was not checked for what it lacks: %s", error)
        return ""
    return verdict.question.strip() if verdict.lacks_essential else ""


def write_answer(
    query: str, records: Sequence[StepRecord], unmet: Sequence[StepRecord]
) -> tuple[str, list[int]]:
    """The answer, and the steps that it rests on: none if it was not found.

    `unmet` are the failed steps that nothing made up for.
    """
    useful = [r for r in records if r.state == "done" and (r.output or "").strip()]
    # The embedded model garbles figures when it rewords them, so its answers are quotations.
    if not useful or is_small():
        return _quotation(useful, unmet)
    try:
        written = dspy.Predict(WriteAnswer)(query=query, results=_results([*useful, *unmet]))
    except ModelError as error:
        logger.warning("the answer quotes the steps, as the model failed: %s", error)
        return _quotation(useful, unmet)
    if not written.found:
        return f"{NO_ANSWER} {written.answer}".strip(), []
    real = {record.number for record in useful}
    text = _CITATION.sub(lambda cited: cited[0] if int(cited[1]) in real else "", written.answer)
    in_text = {int(number) for number in _CITATION.findall(text)}
    cites = sorted(in_text | real.intersection(written.cited_steps))
    if not cites:
        return _quotation(useful, unmet)  # an answer that rests on no step is the model's own
    return text + "".join(f" [step {number}]" for number in cites if number not in in_text), cites


def _results(records: Sequence[StepRecord]) -> str:
    share = RESULTS_SHOWN // len(records)
    lines = []
    for record in sorted(records, key=lambda record: record.number):
        result = f"Output: {record.output}" if record.state == "done" else f"Error: {record.error}"
        lines += [f"Step {record.number}, {_indented(record.task)}", _indented(result[:share])]
    return "\n".join(lines)


def describe_outputs(outputs: Mapping[int, str]) -> str:
    return "\n".join(f"Step {number}: {_indented(text)}" for number, text in outputs.items())


def _indented(text: str) -> str:
    """Only our own headings start at the margin, so no text can pass for another step's."""
    return "\n    ".join(text.splitlines())


def _quotation(useful: Sequence[StepRecord], unmet: Sequence[StepRecord]) -> tuple[str, list[int]]:
    """Each distinct output with its step. After a failure or a miss they are no whole answer."""
    first_step: dict[str, int] = {}
    for record in useful:
        first_step.setdefault((record.output or "").strip(), record.number)
    lines = [
        f"{clip_with_note(text, QUOTE_LENGTH)} [step {number}]"
        for text, number in first_step.items()
    ]
    misses = [looks_like_a_miss(record) for record in useful]
    if lines and not unmet and not any(misses):
        return "\n".join(lines), list(first_step.values())
    causes = [f"Step {record.number} failed: {record.error}" for record in unmet]
    heading = NO_ANSWER if all(misses) else NO_WHOLE_ANSWER
    return "\n".join([heading, *causes, *lines]), []
