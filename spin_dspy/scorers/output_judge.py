"""Whether a text gives a result, or only apologises, refuses, asks back or reports an error.

A logistic regression on hashed n-grams. optimizers/training/output_judge.py fits it.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy.sparse import csr_matrix
from scipy.special import expit

from spin_dspy.data.runs import StepRecord
from spin_dspy.modules.misses import looks_like_a_miss, output_start

WEIGHTS_FILE = Path(__file__).with_suffix(".json")
LIKELY = 0.5  # an output below this probability is in doubt
BUCKETS = 2**16
OPENING = 80  # characters that count twice: a failure is usually stated first
UNIT = 0.01  # weights are stored as whole multiples of this


class JudgeWeights(BaseModel):
    version: Literal[1] = 1  # of `features` too
    bias: float
    weights: list[int]


def features(texts: Sequence[str]) -> csr_matrix:
    """Words, pairs of words and parts of words. All numbers look alike."""
    # Imported late: it takes most of a second, and cutting a plan has no use for it.
    from sklearn.feature_extraction.text import HashingVectorizer

    options = {"n_features": BUCKETS, "binary": True, "alternate_sign": False}
    words = HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **options)
    parts = HashingVectorizer(ngram_range=(3, 5), analyzer="char_wb", **options)
    whole, openings = [_plain(t) for t in texts], [_plain(t[:OPENING]) for t in texts]
    return words.transform(whole) + words.transform(openings) + parts.transform(whole)


def _plain(text: str) -> str:
    text = text.encode(errors="replace").decode()  # JSON logs can hold lone surrogates
    text = re.sub(r"\d+", "0", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return f"^ {text} $"


@cache
def _shipped() -> tuple[np.ndarray, float]:
    stored = JudgeWeights.model_validate_json(WEIGHTS_FILE.read_bytes())
    return UNIT * np.array(stored.weights), stored.bias


@lru_cache(maxsize=4096)  # a run asks again after every step
def judge_text(text: str) -> float:
    """The probability that `text`, the start of an output, gives a result."""
    weights, bias = _shipped()
    return float(expit(features([text]) @ weights + bias)[0])


def result_probability(record: StepRecord) -> float:
    """The probability that a finished step gave a result: 0 for an error or an empty output."""
    return 0.0 if looks_like_a_miss(record) else judge_text(output_start(record))


def in_doubt(record: StepRecord) -> bool:
    return result_probability(record) < LIKELY
