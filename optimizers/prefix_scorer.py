"""Asking critics about prefixes. A prefix is simulated once, for all variants."""

import dspy

from spin_dspy.data.prefixes import prefix_fields
from spin_dspy.data.runs import Run
from spin_dspy.lm.usage import Usage
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.stopper import Stopper
from spin_dspy.optimizers.calls import Call, call_module, map_with_progress
from spin_dspy.optimizers.variants import Variant

Prefix = tuple[Run, int]


def all_prefixes(runs: list[Run]) -> list[Prefix]:
    return [(run, kept) for run in runs for kept in range(1, len(run.steps))]


class PrefixScorer:
    """Remembers every call, so that nothing is asked twice."""

    def __init__(self, stopper: Stopper, settings: Settings, threads: int) -> None:
        self._stopper, self._settings, self._threads = stopper, settings, threads
        self._simulations: dict[tuple[int, int], Call] = {}
        self._verdicts: dict[str, dict[tuple[int, int], Call]] = {}

    def ask(self, variant: Variant, prefixes: list[Prefix], label: str) -> None:
        verdicts = self._verdicts.setdefault(variant.name, {})

        def judge(prefix: Prefix) -> None:
            run, kept = prefix
            outcome = "" if variant.blind else self._outcome(run, kept)
            inputs = {**prefix_fields(run.query, run.steps, kept), "outcome": outcome}
            verdicts[id(run), kept] = call_module(
                variant.module, {**inputs, "scenario": run.scenario}
            )

        fresh = [(run, kept) for run, kept in prefixes if (id(run), kept) not in verdicts]
        map_with_progress(judge, fresh, self._threads, f"{variant.name}, {label}")

    def scores(
        self, variant: Variant, runs: list[Run], field: str = "probability"
    ) -> list[list[float]]:
        """A prefix that was not asked about, or got a bad reply, scores 0: go on."""

        def score(run: Run, kept: int) -> float:
            call = self._verdicts[variant.name].get((id(run), kept))
            return float(call.prediction[field]) if call and call.prediction is not None else 0.0

        return [[score(run, kept) for kept in range(1, len(run.steps))] for run in runs]

    def cost(self, variant: Variant, run: Run, kept: int) -> Usage:
        """What deciding this prefix would cost at run time."""
        usage = self._verdicts[variant.name][id(run), kept].usage
        return usage if variant.blind else usage + self._simulations[id(run), kept].usage

    def calls(self, variant: Variant) -> list[Call]:
        return list(self._verdicts[variant.name].values())

    def _outcome(self, run: Run, kept: int) -> str:
        def simulate() -> dspy.Prediction:
            text = self._stopper.simulate(run.query, run.steps, kept, self._settings, run.scenario)
            return dspy.Prediction(outcome=text)

        if (id(run), kept) not in self._simulations:
            self._simulations[id(run), kept] = call_module(simulate, {})
        prediction = self._simulations[id(run), kept].prediction
        return "" if prediction is None else prediction.outcome
