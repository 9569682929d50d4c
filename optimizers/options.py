"""What a compile is asked to do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import dspy

    from spin_dspy.program import Spin

GATE = "gate"
ZERO_SHOT = "zero-shot"
DEFAULT_OPTIMIZERS = (ZERO_SHOT, "labeled", "bootstrap", "nearest")
OPTIMIZERS = (*DEFAULT_OPTIMIZERS, "mipro", "gepa", GATE)
MODULES = ("critic", "planner", "repair", "simulator")
SIMULATORS = ("model", "nearest", "off")
DEFAULT_RISK = 0.02
DEFAULT_CALL_PRICE = 0.01  # in steps: a model call is cheap beside a step in a plant
DEFAULT_CALLS = 1200
# These write whole plans or sentences, which takes several times as long as a verdict.
DEFAULT_WRITING_CALLS = 240


@dataclass(frozen=True)
class Options:
    """docs/reference.md describes each of these as a flag of `compile`."""

    lm: "dspy.BaseLM"
    teacher: "dspy.BaseLM | None" = None
    module: str = "critic"
    optimizers: tuple[str, ...] = DEFAULT_OPTIMIZERS
    risk: float = DEFAULT_RISK
    max_calls: int | None = None
    threads: int = 1
    gate: bool = True
    simulator: str | None = None  # by default `nearest` on the embedded model, else `model`
    memory: str | None = None
    base: "Spin | None" = None
    hold_out: bool = True
    never_skip: tuple[str, ...] = ()
    call_price: float = DEFAULT_CALL_PRICE

    @property
    def simulator_mode(self) -> str:
        from spin_dspy.lm.capabilities import capabilities  # not for --help: it imports DSPy

        return self.simulator or ("model" if capabilities(self.lm).reliable else "nearest")

    @property
    def variants(self) -> list[str]:
        return [name for name in dict.fromkeys(self.optimizers) if name != GATE]

    @property
    def budget(self) -> int:
        default = DEFAULT_CALLS if self.module == "critic" else DEFAULT_WRITING_CALLS
        return self.max_calls or default
