"""What a compile found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from spin_dspy.data.splits import Splits
from spin_dspy.lm.usage import Usage
from spin_dspy.optimizers.calls import Call
from spin_dspy.optimizers.evaluation import Cuts, Evidence, Row
from spin_dspy.optimizers.options import GATE, Options
from spin_dspy.optimizers.variants import Variant
from spin_dspy.program import Spin

CHANCE_AUC = 0.6  # a critic that ranks steps no better than this is not worth calibrating


@dataclass
class Trial:
    """A variant with the program that it makes, its figures and its calls."""

    variant: Variant
    program: Spin
    figures: dict[str, float | None] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    scores: Sequence[dict[str, float]] = ()  # of the test examples, for a module that writes
    dropped: bool = False  # it clearly lost on the first validation plans, and was not tested
    failure: str | None = None  # why none of its replies was usable

    def validated(self, score: float, cuts: Cuts) -> None:
        self.figures = {
            "validation_score": score,
            "validation_auc": cuts.auc,
            "validation_calls_per_plan": cuts.row("")["calls_per_plan"],
            "validation_plans": len(cuts.runs),
        }
        if cuts.failures and len(cuts.failures) == sum(len(run.steps) > 1 for run in cuts.runs):
            self.failure = cuts.failures[-1]

    @property
    def beats_chance(self) -> bool:
        return (self.figures["validation_auc"] or 0) > CHANCE_AUC

    @property
    def rank(self) -> tuple[float, ...]:
        score, auc, calls, _ = (figure or 0 for figure in self.figures.values())
        return not self.failure, score, auc, -calls

    def tested(self, cuts: Cuts | None, calls: list[Call]) -> None:
        self.calls = calls
        row = cuts.row("") if cuts else {}
        self.figures |= {f"test_{key}": value for key, value in row.items() if key != "name"}


@dataclass
class Compiled:
    program: Spin
    best: str  # the best variant, whether or not the program asks it
    trials: list[Trial]
    splits: Splits
    options: Options
    table: list[Row] = field(default_factory=list)
    tested: Sequence[Any] = ()  # the runs or examples behind the table
    contenders: Sequence[str] = ()  # the ways to decide that were calibrated, the winner first
    chosen_row: str | None = None  # the table's row for the program
    compared: dict[str, Cuts] = field(default_factory=dict)  # the cuts behind the table's rows
    cuts: Cuts | None = None  # the program on test runs; for the critic only
    evidence: Evidence | None = None
    baseline: Row | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0

    @property
    def chosen(self) -> str:
        unused = self.options.module == "critic" and self.program.rule.decider == "gate"
        return GATE if unused else self.best

    def decision(self) -> str:
        """One sentence on who decides, how often and at what cost."""
        if self.options.module != "critic":
            return f"The {self.options.module} uses the {self.best} variant."
        rule = self.program.rule
        if not rule.threshold:
            return "No cut is safe, so this program keeps every step and saves nothing."
        if rule.decider == "gate":
            return f"The gate decides every plan, with no model calls{self._why_no_critic()}."
        who = f"The critic ({self.best}) decides"
        rest = "; the gate decides the rest" * (rule.decider == "cascade")
        if not self.evidence:
            return f"{who} {'where the gate is unsure' if rest else 'every plan'}{rest}."
        row = self.evidence.measures
        cost = f"{row['calls_per_plan']:.2f} model calls and {row['tokens_per_plan']:,.0f} tokens"
        return f"{who} {row['critic_share']:.0%} of the test plans, at {cost} a plan{rest}."

    def _why_no_critic(self) -> str:
        if not self.trials:
            return ""
        best = next(trial for trial in self.trials if trial.variant.name == self.best)
        if best.beats_chance and "critic" not in self.contenders:
            return ", as there were too few calls or scenarios to calibrate a critic"
        return f", as the best critic ({self.best}) did not clearly beat it"

    def promise(self) -> str:
        """The risk that the logs can certify."""
        risk, asked = self.program.rule.risk, self.options.risk
        if self.options.module != "critic":
            return ""
        if risk == asked:
            above = self.evidence and (self.evidence.measures["premature"] or 0) > asked
            noise = " One sample can show more, as this one does." * bool(above)
            return (
                f"Calibrated so that on average at most {risk:.1%} of plans are premature.{noise}"
            )
        gate = self.program.rule.decider == "gate"
        certified = f"only a risk of {risk:.1%}" if risk else "no risk"
        kept = ", so the gate keeps its shipped threshold or a stricter one" * gate
        return f"These logs have too few scenarios for {asked:.1%}. They certify {certified}{kept}."

    def summary(self) -> dict[str, Any]:
        parts = {**self.splits._asdict(), "test": self.tested}
        return {
            "chosen": self.chosen,
            "best_variant": self.best,
            "decision": self.decision(),
            "promise": self.promise(),
            "synthetic": self.program.origin.synthetic,
            "scenarios": {name: len({r.scenario for r in part}) for name, part in parts.items()},
            "test_runs": len(self.tested),
            "variants": {trial.variant.name: trial.figures for trial in self.trials},
            "dropped": [trial.variant.name for trial in self.trials if trial.dropped],
            "failed": {t.variant.name: t.failure for t in self.trials if t.failure},
            "table": self.table,
            "chosen_row": self.chosen_row,
            # Version 1 rescaled a critic's log-odds by these two. Nothing is rescaled now.
            "rule": {"slope": 1.0, "shift": 0.0}
            | self.program.rule.model_dump(exclude={"version1", "prompt"}),
            "evidence": self.evidence and asdict(self.evidence),
            "baseline": self.baseline,
            "usage": asdict(self.usage),
            "seconds": self.seconds,
        }


class Report(dict[str, Any]):
    """What `compile --json` prints. As text, it is the comparison in brief."""

    def __str__(self) -> str:
        if "decision" not in self:
            return repr(self)  # a dry run's estimate
        table = self._table() if self["module"] == "critic" and self["table"] else []
        return "\n".join(
            [*table, *self.drops(), *filter(None, [self["promise"], self["decision"]])]
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))

    def drops(self) -> list[str]:
        """Which variants have no row, and why."""
        losers = [name for name in self["dropped"] if name not in self["failed"]]
        lines = [f"{name} failed: {cause}" for name, cause in self["failed"].items()]
        return lines + [f"Dropped early, as clearly losing: {', '.join(losers)}."] * bool(losers)

    def _table(self) -> list[str]:
        """The program first. Rows that would read the same are shown once."""
        evidence, chosen = self["evidence"], self["chosen_row"]
        rows = {row["name"]: row for row in self["table"][: -len(evidence["baselines"])]}
        names = {_figures(rows.pop(chosen), self["test_runs"]): [chosen]}
        if evidence["runs"] > self["test_runs"]:  # it calls no model, so it was tested on more
            names[_figures(evidence["measures"], evidence["runs"])] = [f"{chosen}, all test plans"]
        starred = len(names)
        for name, row in rows.items():
            # A cascade that asked about no test plan says nothing of its critic.
            if row["critic_share"] or not name.startswith(f"{GATE} + "):
                names.setdefault(_figures(row, self["test_runs"]), []).append(name)
        width = max(len(first) for first, *_ in names.values())
        lines = [f"  {'':{width}}  plans  waste removed  premature  calls/plan"]
        for place, (figures, (first, *_)) in enumerate(names.items()):
            lines.append(f"{'*' if place < starred else ' '} {first:{width}}  {figures}")
        kind = "synthetic " * self["synthetic"]
        lines.append(f"* The compiled program. All plans are of {kind}scenarios that it never saw.")
        same = [(first, "; ".join(rest)) for first, *rest in names.values() if rest]
        return lines + [f'The same figures as "{first}": {rest}.' for first, rest in same]


def _figures(row: Row, plans: int) -> str:
    shares = (row["waste_removed"], row["premature"])
    waste, premature = ("-" if share is None else f"{share:.0%}" for share in shares)
    return f"{plans:5}  {waste:>13}  {premature:>9}  {row['calls_per_plan']:10.2f}"
