"""What a compile found."""

from dataclasses import asdict, dataclass, field
from typing import Any

from spin_dspy.lm.usage import Usage
from spin_dspy.optimizers.calls import Call
from spin_dspy.optimizers.evidence import Cuts, Evidence, Row
from spin_dspy.optimizers.variants import Variant
from spin_dspy.program import Spin


@dataclass(frozen=True)
class Trial:
    """A variant with its figures, its calls and the program that it makes."""

    variant: Variant
    program: Spin
    figures: dict[str, float | None]
    calls: list[Call]


@dataclass
class Compiled:
    program: Spin
    chosen: str
    trials: list[Trial]
    table: list[Row]
    scenarios: dict[str, int]  # in each split; for the test, those in the table
    test_runs: int
    cuts: Cuts | None = None  # the program on test runs; for the critic only
    evidence: Evidence | None = None
    baseline: Row | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0

    def summary(self) -> dict[str, Any]:
        rule = self.program.stopper.rule
        return {
            "chosen": self.chosen,
            "synthetic": self.program.origin.synthetic,
            "scenarios": self.scenarios,
            "test_runs": self.test_runs,
            "variants": {trial.variant.name: trial.figures for trial in self.trials},
            "table": self.table,
            "rule": rule and rule.model_dump(),
            "evidence": self.evidence and asdict(self.evidence),
            "baseline": self.baseline,
            "usage": asdict(self.usage),
            "seconds": self.seconds,
        }
