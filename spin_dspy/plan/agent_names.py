"""Which allowed agent a planner meant, where that is beyond doubt."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from spin_dspy.plan.agents import Agent

_MISSPELT = 0.9  # difflib's ratio: about one letter in ten
_RIVAL = 0.75
_LONGEST_NAME = 200
_REMARK = re.compile(r"\(|\s[-\u2013\u2014]\s|:")
_NOBODY = re.compile(
    r"\W*(?:(?:none|null|n/?a|no agent(?: needed| required)?"
    r"|executor|(?:ai )?assistant|self)\W*(?:\(.*)?)?"
    r"|[(\[](?:no\b.*|(?!.*agent).*)[)\]]",
    re.IGNORECASE | re.DOTALL,
)


class AgentNames:
    def __init__(self, agents: Sequence[Agent]) -> None:
        self.agents = {agent.name: agent for agent in agents}
        self._keys = {agent.name: _key(agent.name) for agent in agents}
        self._seen: dict[str, list[str]] = {}

    def candidates(self, text: str) -> list[str]:
        """The agents that a field may mean. Only a single one is safe to take."""
        if text in self.agents:
            return [text]
        if text not in self._seen:
            self._seen[text] = self._search(text)
        return self._seen[text]

    def _search(self, text: str) -> list[str]:
        whole, head = _key(text), _key(_REMARK.split(text, maxsplit=1)[0])
        if same := self._names(whole):
            return same
        if len(named := [name for name, key in self._keys.items() if key and key in whole]) > 1:
            # Of "Pumps" and "Heat Pumps", the text "Heat Pumps (east)" names only the second.
            rest = whole.replace(head, "", 1) if self._names(head) else whole
            return named if any(self._keys[name] in rest for name in named) else self._names(head)
        return self._names(head) or self._nearly(head)

    def _names(self, key: str) -> list[str]:
        return [name for name, known in self._keys.items() if key and known == key]

    def _nearly(self, key: str) -> list[str]:
        """Agents whose name this is the greater part of, or is a misspelling of."""
        if not key or len(key) > _LONGEST_NAME:
            return []
        keys = [
            known
            for known in self._keys.values()
            if re.findall(r"\d+", known) == re.findall(r"\d+", key)
        ]
        begun = [known for known in keys if known.startswith(key)]
        if not any(2 * len(key) > len(known) for known in begun):
            begun = []
        close = get_close_matches(key, keys, cutoff=_MISSPELT) and get_close_matches(
            key, keys, cutoff=_RIVAL
        )
        return [name for name, known in self._keys.items() if known in begun or known in close]


def names_nobody(text: str) -> bool:
    """Whether a field says that no agent is needed, as `None` or a note in brackets does."""
    return len(text) <= _LONGEST_NAME and bool(_NOBODY.fullmatch(text))


def _key(name: str) -> str:
    """A name without case, spacing, markup or a closing "agent"."""
    letters = re.sub(r"[\W_]+", "", name.casefold())
    return letters.removesuffix("agent") or letters
