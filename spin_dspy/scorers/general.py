"""The general gate as a program holds it: which weights, and what `compile` fitted on top."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy.special import expit, logit

from spin_dspy.plan.steps import Step
from spin_dspy.scorers.encoder import (
    NETWORK_FILE,
    SETTINGS_FILE,
    TOKENIZER_FILE,
    Encoder,
    Reading,
    load_encoder,
)
from spin_dspy.selection import Outputs, Scores

_FILES = (NETWORK_FILE, TOKENIZER_FILE, SETTINGS_FILE)
_SURE = 1e-6  # keeps log-odds finite

_unpacked: dict[str, Encoder] = {}  # users' own weights, by fingerprint


class Adaptation(BaseModel):
    """A logistic regression over `features`, fitted to a user's logs."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    weights: list[float]
    bias: float

    def __call__(self, reading: Reading) -> list[float]:
        return expit(features(reading) @ self.weights + self.bias).tolist()


def features(reading: Reading) -> np.ndarray:
    """A row for each step: the encoder's two log-odds, then its vector at unit length."""
    odds = logit(np.clip([reading.needed, reading.goal], _SURE, 1 - _SURE)).T
    lengths = np.linalg.norm(reading.vectors, axis=1, keepdims=True)
    return np.hstack([odds, reading.vectors / np.maximum(lengths, _SURE)])


class GeneralGate(BaseModel):
    """Scores every step of a plan in any domain, with no language model."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    kind: Literal["general"]
    fingerprint: str  # of the weights that the program's threshold was set on
    adaptation: Adaptation | None = None
    files: dict[str, bytes] = {}  # weights from `spin-dspy train`, so that the program is one file

    @classmethod
    def of(cls, folder: Path | None = None) -> Self:
        """The shipped gate, or the one that `spin-dspy train` wrote to `folder`."""
        fingerprint = load_encoder(folder).fingerprint
        files = {name: (folder / name).read_bytes() for name in _FILES} if folder else {}
        return cls(kind="general", fingerprint=fingerprint, files=files)

    @property
    def encoder(self) -> Encoder:
        if not self.files:
            return load_encoder()
        if self.fingerprint not in _unpacked:
            with tempfile.TemporaryDirectory() as folder:
                for name in _FILES:
                    Path(folder, name).write_bytes(self.files.get(name, b""))
                _unpacked[self.fingerprint] = Encoder(Path(folder))
        return _unpacked[self.fingerprint]

    def __call__(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Scores:
        if len(steps) == 1:
            return Scores([1.0], "gate")
        return self.scores(steps, self.encoder.read(query, steps))

    def scores(self, steps: Sequence[Step], reading: Reading | str) -> Scores:
        if isinstance(reading, str):
            return Scores.abstain(steps, "unfamiliar", f"unfamiliar, so not cut: {reading}")
        return Scores(self.adaptation(reading) if self.adaptation else reading.needed, "gate")
