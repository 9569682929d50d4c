"""Scenarios, and splits by scenario that stay put as logs grow."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from spin_dspy.data.runs import Run

TRAIN_SHARE = 0.6
VALIDATION_SHARE = 0.2

_WORD = re.compile(r"\w+")


class Splits(NamedTuple):
    train: list[Run]
    validation: list[Run]
    test: list[Run]


def question_key(query: str) -> str:
    """Hash a question, ignoring letter case, punctuation and spacing."""
    words = " ".join(_WORD.findall(unicodedata.normalize("NFKC", query).casefold())).encode()
    return hashlib.blake2b(words, digest_size=8).hexdigest()


def split(runs: Iterable[Run]) -> Splits:
    """Divide runs 60/20/20. A run's side depends on its scenario and on nothing else."""
    splits = Splits([], [], [])
    for run in runs:
        position = _position(f"split:{run.scenario}")
        if position < TRAIN_SHARE:
            splits.train.append(run)
        elif position < TRAIN_SHARE + VALIDATION_SHARE:
            splits.validation.append(run)
        else:
            splits.test.append(run)
    return splits


def fold_of(scenario: str, folds: int, seed: int = 0) -> int:
    """Give a scenario its fold, from 0, independently of `split` and of other seeds."""
    return int(_position(f"fold:{seed}:{scenario}") * folds)


def fingerprint(runs: Iterable[Run]) -> str:
    """Hash what training sees of the runs. Their order and their file names do not count."""
    digests = sorted(hashlib.sha256(ascii(_trained_on(run)).encode()).digest() for run in runs)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _trained_on(run: Run) -> tuple[object, ...]:
    steps = [
        (s.task, s.agent, s.depends_on, s.expected_output, s.output, s.error, s.grade)
        for s in run.steps
    ]
    label: object = run.label and (run.covered_at, run.answered_at)
    if run.label and run.label.needed:
        label = (run.covered_at, run.answered_at, sorted(run.label.needed), sorted(run.unscored))
    return run.scenario, run.query, steps, label, run.already_cut


def _position(text: str) -> float:
    """A place in [0, 1) that is the same in every process."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48
