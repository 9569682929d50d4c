"""Which model a program was compiled on, and finding it again."""

import logging
import os
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

import dspy
from dspy.lm15 import Request, Response
from pydantic import BaseModel

from spin_dspy.errors import ModelError
from spin_dspy.lm.models import API_BASE_VARIABLE, choose_model

_LOOPBACK = ("localhost", "127.0.0.1", "::1")

logger = logging.getLogger(__name__)


class ModelIdentity(BaseModel):
    name: str
    api_base: str | None = None  # without any user, password or query

    @classmethod
    def of(cls, lm: dspy.BaseLM) -> Self:
        if not (base := lm.kwargs.get("api_base")):
            return cls(name=lm.model)
        parts = urlsplit(base)
        host = parts.netloc.rpartition("@")[2]
        return cls(name=lm.model, api_base=f"{parts.scheme}://{host}{parts.path}")

    def connect(self) -> dspy.LM:
        """A file must not be able to send its reader's key and queries to a host of its choice."""
        if self.api_base is None:
            return choose_model(self.name)
        local = urlsplit(self.api_base).hostname in _LOOPBACK
        if base := os.environ.get(API_BASE_VARIABLE) or (self.api_base if local else None):
            return choose_model(self.name, base)
        return dspy.LM(self.name, engine=_Unconnected(self), cache=False, num_retries=0)


@dataclass(frozen=True)
class _Unconnected:
    """Fails only when called, since a gate often cuts with no model."""

    model: ModelIdentity

    def complete(self, request: Request) -> Response:
        raise ModelError(
            f"this program was compiled on {self.model.name} at {self.model.api_base}. To call "
            f"that server, set {API_BASE_VARIABLE} to its address; or pass another model as lm"
        )


class ModelSource:
    """A program's model: the one given, else the one set in DSPy, else the one compiled on."""

    def __init__(self, given: dspy.BaseLM | None) -> None:
        self.given = given
        self._recorded: dspy.BaseLM | None = None
        self._warned_of: set[str] = set()

    def resolve(self, recorded: ModelIdentity | None) -> dspy.BaseLM:
        if lm := self.given or dspy.settings.lm:
            return lm
        if self._recorded is None:
            self._recorded = recorded.connect() if recorded else choose_model()
        return self._recorded

    def warn_if_other(self, lm: dspy.BaseLM, recorded: ModelIdentity | None) -> None:
        if recorded and lm.model != recorded.name and lm.model not in self._warned_of:
            self._warned_of.add(lm.model)
            logger.warning(
                "This program's threshold was calibrated on %s and does not hold for %s. "
                "Compile again on that model.",
                recorded.name,
                lm.model,
            )

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self
