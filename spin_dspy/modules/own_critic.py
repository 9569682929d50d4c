"""A user's own module as a critic. It takes `query` and `steps`, and gives `goals`."""

from dataclasses import dataclass

import dspy

from spin_dspy.clipping import clip
from spin_dspy.data.context import with_context
from spin_dspy.data.prefixes import as_planned
from spin_dspy.errors import ModelError, SpinError
from spin_dspy.lm.exchange import without_secrets
from spin_dspy.modules.critic import NO_VERDICT, Critic
from spin_dspy.modules.plan_critic import PlanCritic, scores_from
from spin_dspy.selection import Question, Scores

CAUSE_CHARACTERS = 300


@dataclass(frozen=True)
class OwnCritic:
    module: dspy.Module

    def score_steps(self, question: Question, *unused: object) -> Scores:
        """It is shown no predictions or outputs. If it raises, or names no goal, all steps run."""
        steps = as_planned(question.steps)
        try:
            reply = self.module(query=with_context(question.query, question.context), steps=steps)
            return scores_from(reply, steps)
        except ModelError as error:
            cause = str(error)
        except SpinError:
            raise
        except Exception as error:
            raised = without_secrets(f"{type(error).__name__}: {error}", dspy.settings.lm)
            cause = f"{type(self.module).__name__} raised {clip(raised, CAUSE_CHARACTERS)}"
        return Scores.keep_all(steps, "failure", f"{NO_VERDICT}{cause}")


def as_critic(module: dspy.Module) -> Critic | PlanCritic | OwnCritic:
    return module if isinstance(module, Critic | PlanCritic) else OwnCritic(module)
