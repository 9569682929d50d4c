"""Asks for what a query lacks, before anything is planned."""

import logging
import re
from collections.abc import Sequence

import dspy

from spin_dspy.errors import ModelError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.modules.tool import Tool
from spin_dspy.plan.agents import Agent
from spin_dspy.signatures.clarifier import Clarify

logger = logging.getLogger(__name__)

CLOSE_SCORE = 0.05
OPTIONS_SHOWN = 12
# Such a query covers several things, or leaves it to an earlier step to find which is meant.
_SEVERAL = re.compile(r"(?i)\b(and|then|which|each|both|every|all|any\w*)\b|[.?;] +\w")


class Clarifier(dspy.Module):
    """Returns `.question`, which is `None` where the query can be planned as it is."""

    def __init__(self) -> None:
        super().__init__()
        self.clarify = dspy.Predict(Clarify)

    def forward(
        self, query: str, agents: Sequence[Agent], tools: Sequence[Tool]
    ) -> dspy.Prediction:
        if not capabilities().reliable:
            return dspy.Prediction(question=question_from_tools(query, tools))
        listed = "\n".join(f"{agent.name}: {agent.description}" for agent in agents)
        try:
            verdict = self.clarify(agents=listed, query=query)
        except ModelError as error:
            logger.warning("the query was not checked for what it lacks: %s", error)
            return dspy.Prediction(question=None)
        question = verdict.question.strip() if verdict.lacks_essential else None
        return dspy.Prediction(question=question or None)


def question_from_tools(query: str, tools: Sequence[Tool]) -> str | None:
    """Ask when every tool that fits the query needs a choice that the query does not make.

    The embedded model says yes to everything, so it has no part in this.
    """
    from spin_dspy.modules.tool_matching import rank_tools

    if not tools or _SEVERAL.search(query):
        return None
    matches = rank_tools(tools, query)
    close = [match for match in matches if match.score >= matches[0].score - CLOSE_SCORE]
    if not all(match.lacking for match in close):
        return None
    questions = []
    for name in close[0].lacking:
        options = close[0].tool.choices(name)
        listed = f" ({', '.join(map(str, options))})" if 0 < len(options) <= OPTIONS_SHOWN else ""
        questions.append(f"Which {name.replace('_', ' ')}{listed}?")
    return " ".join(questions)
