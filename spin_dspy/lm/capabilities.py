"""What a model can do. Other folders ask this, and never which model it is."""

from dataclasses import dataclass

import dspy

from spin_dspy.lm.embedded import MODEL_NAME


@dataclass(frozen=True)
class Capabilities:
    """The defaults describe a capable hosted model."""

    reliable: bool = True  # its own yes or no, and its prose, can be trusted
    grammar: bool = False  # decoding follows a schema, so replies are short and well formed
    parallel: bool = True  # calls from several threads overlap
    context_characters: int = 120_000  # of input that one prompt should hold
    max_plan_steps: int | None = None  # it writes no longer plan, and no tool calls in one


_EMBEDDED = Capabilities(
    reliable=False, grammar=True, parallel=False, context_characters=6_000, max_plan_steps=6
)


def capabilities(lm: dspy.BaseLM | None = None) -> Capabilities:
    """Those of `lm`, or of DSPy's current model. With no model, the defaults."""
    name = getattr(lm or dspy.settings.lm, "model", None)
    return _EMBEDDED if name == MODEL_NAME else Capabilities()
