"""What the planner, repair, simulator and critic share: one predictor and its saved prompt."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Self

import dspy
import numpy as np
from pydantic import BaseModel

from spin_dspy.lm.embeddings import embed
from spin_dspy.lm.models import using

Demo = dict[str, Any]


class PromptState(BaseModel):
    """A module as saved. Demos name their fields, so a reordered signature cannot misread them."""

    instructions: str
    signature: str  # a fingerprint of the fields
    demos: list[Demo] = []
    pool: list[Demo] = []


class DemoPool:
    """Demos to choose from for each call. Unlike `KNNFewShot`'s, they survive saving."""

    def __init__(self, demos: Sequence[Demo], locate: Callable[[Sequence[Demo]], np.ndarray]):
        self.demos = list(demos)
        self._locate = locate

    @cached_property
    def _points(self) -> np.ndarray:
        return self._locate(self.demos)

    def nearest(self, inputs: Demo, count: int, allowed: Callable[[Demo], bool]) -> list[Demo]:
        """The nearest demo comes last, where a small model heeds it most."""
        distances = np.linalg.norm(self._points - self._locate([inputs]), axis=1)
        # Rounding keeps the order of ties the same however the texts were batched.
        ranked = (self.demos[index] for index in np.argsort(distances.round(4), kind="stable"))
        return list(islice(filter(allowed, ranked), count))[::-1]

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


class Prompted(dspy.Module):
    """A predictor whose demos are fixed, or the nearest ones in a pool."""

    NEIGHBOURS: ClassVar[int] = 3
    LOCATED_BY: ClassVar[str] = "query"

    def __init__(self, signature: type[dspy.Signature]) -> None:
        super().__init__()
        self.predict = dspy.Predict(signature)
        self.pool: DemoPool | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> dspy.Prediction:
        with using(self.predictors()[0].lm):  # None unless `set_lm` gave it a model of its own
            return super().__call__(*arguments, **keywords)

    async def aforward(self, *arguments: Any, **keywords: Any) -> dspy.Prediction:
        # Looked up on the class, since DSPy warns of any other way to `forward`.
        with using(self.predictors()[0].lm):
            return await asyncio.to_thread(type(self).forward, self, *arguments, **keywords)

    @classmethod
    def locate(cls, demos: Sequence[Demo]) -> np.ndarray:
        """A point for each demo, such that like cases lie close."""
        return embed([demo[cls.LOCATED_BY] for demo in demos])

    def with_pool(self, demos: Sequence[Demo]) -> Self:
        module = self.deepcopy()
        module.pool = DemoPool([self._saved(d) for d in demos], self.locate) if demos else None
        return module

    def demos_for(
        self, inputs: Demo, scenario: str | None, fits: Callable[[Demo], bool] = lambda demo: True
    ) -> list[Demo]:
        """While compiling, `scenario` keeps a run's own answers out of its prompt."""
        scenario = scenario or dspy.settings.get("spin_scenario")

        def allowed(demo: Demo) -> bool:
            return (scenario is None or demo.get("scenario") != scenario) and fits(demo)

        if self.pool:
            return self.pool.nearest(inputs, self.NEIGHBOURS, allowed)
        return [demo for demo in map(self._saved, self.predict.demos) if allowed(demo)]

    def state(self) -> PromptState:
        return PromptState(
            instructions=self.predict.signature.instructions,
            signature=self.fingerprint(),
            demos=[self._saved(demo) for demo in self.predict.demos],
            pool=self.pool.demos if self.pool else [],
        )

    def restored(self, state: PromptState) -> Self:
        module = self.with_pool(state.pool)
        module.predict.signature = module.predict.signature.with_instructions(state.instructions)
        module.predict.demos = [dspy.Example(**demo) for demo in state.demos]
        return module

    def fingerprint(self) -> str:
        fields = self.predict.signature.fields.items()
        described = [(name, field.json_schema_extra["desc"]) for name, field in fields]
        return hashlib.sha256(repr(described).encode()).hexdigest()[:12]

    def _saved(self, demo: Any) -> Demo:
        """Bootstrapping leaves log-probabilities and bookkeeping in its demos."""
        # The agents are those of each call, not of the demo's.
        names = [*(name for name in self.predict.signature.fields if name != "agents"), "scenario"]
        return {name: demo[name] for name in names if demo.get(name) is not None}
