"""The pieces in which a query and a task are compared: words, clauses and openings."""

import re

import numpy as np

from spin_dspy.lm.embeddings import embed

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
