"""Rewriting a module's instructions from feedback on its mistakes."""

import dspy


class ImproveInstructions(dspy.Signature):
    """Rewrite an assistant's instructions so that it avoids the mistakes in the feedback.

    Keep what already works. State general rules, and name no particular query or asset.
    """

    old_instructions: str = dspy.InputField()
    attempts: str = dspy.InputField(desc="Inputs, the assistant's outputs and feedback on them")
    new_instructions: str = dspy.OutputField()
