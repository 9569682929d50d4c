"""The default memory: exact search in process."""

import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Self

import numpy as np

from spin_dspy.lm.embeddings import DIMENSIONS, embed
from spin_dspy.memory.store import LoggedStep, search_text


class EmbeddedMemory:
    """Holds steps in RAM. They are embedded at the first search, so a program loads quickly."""

    def __init__(self, steps: Iterable[LoggedStep] = ()) -> None:
        self._steps: dict[LoggedStep, None] = {}
        # Logs repeat their tasks, so steps with one text share one row of `_vectors`.
        self._by_text: dict[str, list[LoggedStep]] = {}
        self._texts: list[str] = []
        self._vectors = np.empty((0, DIMENSIONS), dtype=np.float32)
        self._lock = threading.Lock()
        self.add(steps)

    @property
    def steps(self) -> list[LoggedStep]:
        with self._lock:
            return list(self._steps)

    def add(self, steps: Iterable[LoggedStep]) -> None:
        given = list(steps)
        with self._lock:
            for step in given:
                if step not in self._steps:
                    self._steps[step] = None
                    self._by_text.setdefault(search_text(step.task, step.agent), []).append(step)

    def nearest(
        self, task: str, agent: str, k: int = 5, exclude_scenario: str | None = None
    ) -> list[LoggedStep]:
        if k < 1 or not self._steps:
            return []
        vector = embed([search_text(task, agent)])[0]
        with self._lock:
            self._embed_new_texts()
            allowed = (step for step in self._ranked(vector) if step.scenario != exclude_scenario)
            return list(islice(allowed, k))

    def _embed_new_texts(self) -> None:
        if len(self._texts) < len(self._by_text):
            texts = list(self._by_text)
            self._vectors = np.concatenate([self._vectors, embed(texts[len(self._texts) :])])
            self._texts = texts

    def _ranked(self, vector: np.ndarray) -> Iterator[LoggedStep]:
        distances = -(self._vectors @ vector)
        # Texts that differ only past the encoder's length limit tie, up to rounding.
        tied: list[LoggedStep] = []
        previous = -np.inf
        for row in np.argsort(distances):
            if distances[row] - previous > 1e-6:
                yield from sorted(tied, key=LoggedStep.digest)
                tied = []
            tied += self._by_text[self._texts[row]]
            previous = distances[row]
        yield from sorted(tied, key=LoggedStep.digest)

    def __len__(self) -> int:
        return len(self._steps)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self
