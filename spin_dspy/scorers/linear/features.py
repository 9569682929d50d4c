"""What the gate sees of each step: how it relates to the query and to the steps around it.

No feature knows a particular word, asset or agent. Changing one changes the meaning of saved
weights, so `Gate.version` must change with it.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from spin_dspy.lm.embeddings import DIMENSIONS, embed
from spin_dspy.plan.steps import Step

MAX_CHARACTERS = 4000
MAX_WORDS = 128
MAX_CLAUSES = 24
OPENING_WORDS = 4

# Word vectors closer than the second cosine are one word; further than the first, unrelated.
UNRELATED, SAME = 0.45, 0.85

_WORD = re.compile(r"[^\W_]+")
_CLAUSE_END = re.compile(r"[.?!;,]\s|\band\b")
_FUNCTION_WORD = re.compile(
    "a|all|an|and|any|are|as|at|be|been|by|can|could|did|do|does|for|from|had|has|have|how|i|if|in"
    "|is|it|its|me|my|of|on|or|please|should|that|the|there|these|this|those|to|was|we|were|what"
    "|when|which|will|with|would|you|your"
)


class Words:
    """A text's distinct content words, in order, with a vector for each."""

    def __init__(self, text: str) -> None:
        self.spellings = content_words(text)
        self.vectors = embed(self.spellings)
        # Pump 6 and pump 9 are close as vectors and different as things.
        self.is_identifier = np.array(
            [not word.isalpha() and word != "" for word in self.spellings]
        )

    def found_in(self, other: "Words") -> np.ndarray:
        """Say from 0 to 1, for each word, whether the other text has it or a word like it."""
        nearest = (self.vectors @ other.vectors.T).max(axis=1)
        alike = np.clip((nearest - UNRELATED) / (SAME - UNRELATED), 0, 1)
        return np.where(self.is_identifier, [w in other.spellings for w in self.spellings], alike)


def content_words(text: str) -> list[str]:
    """Return at least one word: a text with none gives the empty word."""
    words = dict.fromkeys(_WORD.findall(text[:MAX_CHARACTERS].casefold()))
    return [word for word in words if not _FUNCTION_WORD.fullmatch(word)][:MAX_WORDS] or [""]


def clauses(query: str) -> list[str]:
    """Split a query roughly into the things that it asks for."""
    parts = [part.strip() for part in _CLAUSE_END.split(query[:MAX_CHARACTERS])]
    return [part for part in parts if " " in part][:MAX_CLAUSES] or [query]


def opening(task: str) -> str:
    """Return a task's first words, which say what kind of action it is."""
    return " ".join(task[:MAX_CHARACTERS].split()[:OPENING_WORDS])


MEASUREMENTS = 41  # the leading columns; the rest are three embeddings
WIDTH = MEASUREMENTS + 3 * DIMENSIONS
NEAR_COPY = 0.8  # the cosine above which a task begins to look like a repeat
UNTOUCHED = 0.1  # a clause with a smaller share of its words in the plan has not been taken up


class Features(NamedTuple):
    rows: np.ndarray  # one for each step
    must_keep: int  # so many steps are kept, whatever the scores


def embed_ahead(plans: Iterable[tuple[str, Sequence[Step]]]) -> None:
    """Fill the cache of embeddings in full batches, which is far quicker than text by text."""
    pieces: set[str] = set()
    for query, steps in plans:
        texts = {query, *(text for step in steps for text in (step.task, step.expected_output))}
        pieces.update(texts, clauses(query), (opening(step.task) for step in steps))
        pieces.update(word for text in texts for word in content_words(text))
    embed(list(pieces))


def describe(query: str, steps: Sequence[Step]) -> Features:
    """Compute the features of a plan that has at least one step."""
    tasks = [step.task for step in steps]
    results = [step.expected_output or step.task for step in steps]
    embed_ahead([(query, steps)])
    query_vector, task_vectors = embed([query])[0], embed(tasks)

    asked = Words(query)
    task_words = [Words(task) for task in tasks]
    mentions = np.array([asked.found_in(words) for words in task_words])
    columns = [
        _word_coverage(mentions, importance=asked.vectors @ query_vector),
        _clause_coverage(task_vectors @ embed(clauses(query)).T),
        _own_words(asked, task_words),
        _promised_results(asked, [Words(result) for result in results]),
        _repetition(task_vectors),
        _structure(steps),
        task_vectors,
        embed([opening(task) for task in tasks]),
        embed(results),
    ]
    must_keep = max(_last_item(asked, task_words, task_vectors), _last_request(query, task_words))
    return Features(np.hstack(columns, dtype=np.float32), must_keep)


def _last_item(asked: Words, task_words: Sequence[Words], task_vectors: np.ndarray) -> int:
    """Count up to the last step that is the first to take up one of the query's items.

    An item is an identifier, or a word that takes another's place in a near copy of an earlier
    task, as in "the east fan" and "the west fan". Logs seldom hold such lists, and to the learned
    weights they look like repeats.
    """
    named = np.array([[w in words.spellings for w in asked.spellings] for words in task_words])
    first = _added(named.astype(int)).astype(bool)
    copies = np.tril(task_vectors @ task_vectors.T >= NEAR_COPY, -1)
    replaces = (copies & (~named @ named.T)).any(axis=1)
    items = (first & (asked.is_identifier | replaces[:, None])).any(axis=1)
    return int(max(np.flatnonzero(items), default=0)) + 1


def _last_request(query: str, task_words: Sequence[Words]) -> int:
    """Count up to the first step that shares a word with the query's last clause, or count all.

    Embeddings do not link "have someone fix it" to a work order, so any step may be the one meant.
    """
    *earlier, last = clauses(query)
    if not earlier:
        return 1
    request = Words(last)
    touched = _best_so_far(np.array([request.found_in(words) for words in task_words]))
    return min(int((touched.mean(axis=1) < UNTOUCHED).sum()) + 1, len(task_words))


def _word_coverage(mentions: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """How much of the query this step mentions, adds, leaves to later steps and leaves open."""
    importance = np.maximum(importance, 0.02)
    importance /= importance.sum()
    added, to_come = _added(mentions), _still_to_come(mentions)
    left_open = 1 - _best_so_far(mentions)
    return np.column_stack(
        [
            mentions.mean(axis=1),
            mentions @ importance,
            np.log1p(added.sum(axis=1)),
            np.sqrt(added @ importance),
            np.log1p(to_come.sum(axis=1)),
            np.sqrt(to_come @ importance),
            left_open.mean(axis=1),
            left_open @ importance,
        ]
    )


def _clause_coverage(likeness: np.ndarray) -> np.ndarray:
    """The same by clause, so that the short second half of a query counts as much as the first."""
    behind_best = likeness - likeness.max(axis=0)
    return np.column_stack(
        [
            likeness.max(axis=1),
            _added(likeness).max(axis=1),
            _still_to_come(likeness).max(axis=1),
            _best_so_far(likeness).min(axis=1),
            behind_best.max(axis=1),
            behind_best[:, -1],
        ]
    )


def _own_words(asked: Words, task_words: Sequence[Words]) -> np.ndarray:
    """Where a task's words come from: the query, an earlier task, or neither."""
    rows = []
    for position, words in enumerate(task_words):
        requested = words.found_in(asked)
        said = np.zeros_like(requested)
        for earlier in task_words[:position]:
            said = np.maximum(said, words.found_in(earlier))
        unasked = 1 - np.maximum(requested, said)
        rows.append(
            [
                requested.mean(),
                requested[0],
                requested[:3].mean(),
                said.mean(),
                unasked.mean(),
                np.log1p(unasked.sum()),
                requested @ (1 - said) / ((1 - said).sum() + 0.5),
            ]
        )
    return np.array(rows)


def _promised_results(asked: Words, result_words: Sequence[Words]) -> np.ndarray:
    """How well the step's expected output matches the query."""
    requested = [words.found_in(asked) for words in result_words]
    mentions = np.array([asked.found_in(words) for words in result_words])
    return np.column_stack(
        [
            [found.mean() for found in requested],
            [found[:3].mean() for found in requested],
            mentions.mean(axis=1),
            np.log1p(_added(mentions).sum(axis=1)),
        ]
    )


def _repetition(task_vectors: np.ndarray) -> np.ndarray:
    """How like the task is to any earlier one, to the one before and to the first."""
    likeness = np.tril(task_vectors @ task_vectors.T, -1)
    nearest = likeness.max(axis=1)
    copied = np.maximum(nearest - NEAR_COPY, 0)
    previous = np.append(0, np.diag(likeness, -1))
    return np.column_stack([nearest, copied, _best_so_far(copied), previous, likeness[:, 0]])


def _structure(steps: Sequence[Step]) -> np.ndarray:
    """The step's place in the plan, among the agents and in the graph of dependencies."""
    needed = {number for step in steps for number in step.depends_on}
    rows = []
    for position, step in enumerate(steps):
        earlier = steps[:position]
        # Many logs hold no dependencies at all, which says nothing about any one step.
        linked = bool(needed)
        rows.append(
            [
                position == 0,
                position == 1,
                position == 2,
                position >= 4,
                np.log1p(min(position, 8)),
                any(step.agent == other.agent for other in earlier[-1:]),
                any(step.agent == other.agent for other in earlier),
                linked and position > 0 and not step.depends_on,
                linked and position < len(steps) - 1 and step.number not in needed,
                len(step.depends_on) > 1,
                bool(step.depends_on) and steps[position - 1].number not in step.depends_on,
            ]
        )
    return np.array(rows)


def _best_so_far(values: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(values, axis=0)


def _best_before(values: np.ndarray) -> np.ndarray:
    return np.vstack([np.zeros_like(values[:1]), _best_so_far(values)[:-1]])


def _added(values: np.ndarray) -> np.ndarray:
    """By how much each step beats all the earlier ones."""
    return np.maximum(values - _best_before(values), 0)


def _still_to_come(values: np.ndarray) -> np.ndarray:
    """By how much the best later step beats this one and all the earlier ones."""
    return np.maximum(_best_before(values[::-1])[::-1] - _best_so_far(values), 0)
