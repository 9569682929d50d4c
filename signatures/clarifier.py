"""Asking for what a query lacks."""

import dspy


class Clarify(dspy.Signature):
    """Decide whether the query lacks something essential, such as which asset or which period.

    Ask only for what no agent could look up and no sensible default would settle. Most queries
    need no question.
    """

    agents: str = dspy.InputField()
    query: str = dspy.InputField()
    lacks_essential: bool = dspy.OutputField()
    question: str = dspy.OutputField(desc="one short question for the user, or 'none'")
