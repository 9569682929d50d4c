"""What a compile found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import Splits
from spin_dspy.lm.usage import Usage
from spin_dspy.optimizers.calls import Call
from spin_dspy.optimizers.evaluation import Cuts, Evidence, Row
from spin_dspy.optimizers.variants import Variant
from spin_dspy.program import Spin


@dataclass
class Trial:
    """A variant with the program that it makes, its figures and its calls."""

    variant: Variant
    program: Spin
    figures: dict[str, float | None] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    cuts: Cuts | None = None  # of the test plans

    def tested(self, cuts: Cuts | None, calls: list[Call]) -> None:
        self.cuts, self.calls = cuts, calls
        row = cuts.row("") if cuts else {}
        self.figures |= {f"test_{key}": value for key, value in row.items() if key != "name"}


@dataclass
class Compiled:
    program: Spin
    best_critic: str  # the best variant, of whichever module was compiled
    trials: list[Trial]
    splits: Splits
    table: list[Row] = field(default_factory=list)
    tested: Sequence[Run | Any] = ()  # the runs or examples behind the table
    cuts: Cuts | None = None  # the program on test runs; for the critic only
    evidence: Evidence | None = None
    baseline: Row | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0

    @property
    def chosen(self) -> str:
        return self.best_critic

    def summary(self) -> dict[str, Any]:
        parts = {**self.splits._asdict(), "test": self.tested}
        return {
            "chosen": self.chosen,
            "synthetic": self.program.origin.synthetic,
            "scenarios": {name: len({r.scenario for r in part}) for name, part in parts.items()},
            "test_runs": len(self.tested),
            "variants": {trial.variant.name: trial.figures for trial in self.trials},
            "table": self.table,
            "rule": self.program.rule.model_dump(exclude={"version1"}),
            "evidence": self.evidence and asdict(self.evidence),
            "baseline": self.baseline,
            "usage": asdict(self.usage),
            "seconds": self.seconds,
        }
