"""Matching a task to tools and argument values by its words, for a model too small to do it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from spin_dspy.lm.embeddings import embed
from spin_dspy.lm.tool import Tool

# Values that narrow nothing, so they serve where a task names none.
NEUTRAL = ("all", "any", "normal", "default", "auto")
SYNONYMS = (
    ("average", "mean", "avg", "typical"),
    ("highest", "maximum", "max", "peak", "largest", "greatest", "biggest", "most", "higher"),
    ("lowest", "minimum", "min", "smallest", "least", "lower"),
    ("open", "pending", "outstanding"),
    ("closed", "completed", "finished"),
    ("all", "whole", "entire"),
)
# An imperative that changes something. "Open orders" and "create a list" are not.
_ACTION = re.compile(
    r"(?:^|[,.;:?]|\b(?:and|then|please|you|to|so)\b)\s*(add|book|cancel|close|create|delete|"
    r"file|insert|issue|log|make|open|order|post|put|raise|remove|save|schedule|send|set|"
    r"start|stop|submit|update|write)\s+"
    r"(?!(?:work )?\w+s\b|an? (?:list|summary|report|table)\b)",
)
_EVERY = re.compile(r"(?i)\b(?:each|both|every)(?: of the)?(?: two)? (\w+?)s?\b")
# Added to a tool's cosine similarity with the task. Chosen on the sample's steps.
VALUE_IN_TASK = 0.08
VALUE_IN_CONTEXT = 0.06
VALUE_AWAITED = 0.04
VALUE_UNUSED = -0.12
VALUE_ASSUMED = -0.05
VALUE_LACKING = -0.15
DOES_THE_ACTION = 0.5


@dataclass
class Match:
    """How well a tool fits. `values` holds the candidates for closed and numeric arguments."""

    tool: Tool
    similarity: float
    score: float
    values: dict[str, list[Any]] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)  # required, and named nowhere


def _loose(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def mentioned(values: Sequence[Any], text: str) -> list[Any]:
    """The values that a text names, in its order. `Pump 1` is not named by `Pump 1 B`."""
    rest = f" {_loose(text)} "
    places: dict[int, int] = {}
    for index in sorted(range(len(values)), key=lambda index: -len(str(values[index]))):
        word = _loose(str(values[index]))
        words = next((group for group in SYNONYMS if word in group), (word,))
        pattern = "|".join(re.escape(each.removesuffix("s")) for each in words)
        for match in re.finditer(rf"(?<= )(?:{pattern})s?(?= )", rest) if word else ():
            places.setdefault(index, match.start())
            rest = rest[: match.start()] + "#" * len(match[0]) + rest[match.end() :]
    return [values[index] for index in sorted(places, key=places.__getitem__)]


def named_values(tools: Sequence[Tool], text: str) -> list[Any]:
    """All the tools' values compete, so that `West Boiler` does not also name `boilers`."""
    known = {str(v): v for tool in tools for name in tool.arguments for v in tool.choices(name)}
    # "Both pumps" names every value that is a pump.
    for phrase in list(_EVERY.finditer(text)):
        members = [name for name in known if name.casefold().endswith(f" {phrase[1].casefold()}")]
        text = text.replace(phrase[0], ", ".join(members) or phrase[0])
    return mentioned(list(known.values()), text)


def actions_in(text: str) -> list[str]:
    return _ACTION.findall(text.casefold())


def rank_tools(
    tools: Sequence[Tool], task: str, context: Sequence[str] = (), awaited: int = 0
) -> list[Match]:
    """Best first. A value is looked for in the task, then in each `context` text in turn.

    `awaited` is how many values an earlier step may yet supply.
    """
    texts = {tool.name: f"{_loose(tool.name)}. {tool.description}" for tool in tools}
    acting = {name for name, text in texts.items() if mentioned(actions_in(task), text)}
    # Likeness alone cannot tell "list open orders" from "open an order".
    if any(tool.read_only for tool in tools):
        tools = [tool for tool in tools if tool.read_only or tool.name in acting]
    without_verbs = _ACTION.sub(" ", task.casefold())  # "open" may be a value too
    named = [named_values(tools, text) for text in (without_verbs, *context)]
    general = _generalised(task, named[0], tools, " ".join(texts.values()))
    vectors = embed([general, *(texts[tool.name] for tool in tools)])
    matches = []
    for tool, similarity in zip(tools, vectors[1:] @ vectors[0], strict=True):
        bonus = DOES_THE_ACTION if tool.name in acting and not tool.read_only else 0
        match = Match(tool, float(similarity), float(similarity) + bonus)
        for name in tool.arguments:
            if tool.choices(name):
                _add_choice(match, name, task, named)
            elif name in tool.required and tool.takes_a_number(name):
                _add_number(match, name, [task, *context])
        used = [value for values in match.values.values() for value in values]
        match.score += VALUE_UNUSED * sum(v not in used and v not in NEUTRAL for v in named[0])
        match.score += (VALUE_AWAITED - VALUE_LACKING) * min(awaited, len(match.lacking))
        matches.append(match)
    return sorted(matches, key=lambda match: -match.score)


def _generalised(task: str, values: Sequence[Any], tools: Sequence[Tool], described: str) -> str:
    """Put each argument's name for its value, as descriptions do: "the sensor of the asset"."""
    for value in values:
        if not mentioned([value], described):
            name = next(n for tool in tools for n in tool.arguments if value in tool.choices(n))
            task = re.sub(rf"(?i)\b{re.escape(str(value))}\b", _loose(name), task)
    return task


def _add_choice(match: Match, name: str, task: str, named: Sequence[list[Any]]) -> None:
    tool = match.tool
    options = tool.choices(name)
    neutral = [value for value in options if value in NEUTRAL][:1]
    # Arguments over one set, such as two sensors to correlate, take its values in turn.
    twins = [other for other in tool.arguments if tool.choices(other) == options]
    taken = [value for other in twins for value in match.values.get(other, ())]
    for place, values in enumerate(named):
        if found := [value for value in values if value in options and value not in taken]:
            labelled = [v for v in found if f"{_loose(f'{v} {name}')} " in f"{_loose(task)} "]
            found = labelled or [value for value in found if value not in neutral] or found
            if neutral and len(found) == len(options) - 1 > 1:
                found = neutral  # "open and closed"
            match.values[name] = found[:1] if len(twins) > 1 else found
            match.score += VALUE_IN_CONTEXT if place else VALUE_IN_TASK
            return
    if name in tool.required:
        match.values[name] = neutral or options
        if len(match.values[name]) > 1:
            match.lacking.append(name)
            match.score += VALUE_LACKING
        else:
            match.score += VALUE_ASSUMED


def _add_number(match: Match, name: str, texts: Sequence[str]) -> None:
    for place, text in enumerate(texts):
        text = re.sub(r"(?i)(#S|\b(?:step|task)[ _]?)\d+", "", text)
        if found := re.findall(r"(?:(?<![\w-])-)?\d{1,15}(?:\.\d+)?", text):
            numbers = (float(number) if "." in number else int(number) for number in found)
            match.values[name] = list(dict.fromkeys(numbers))
            match.score += VALUE_IN_CONTEXT if place else VALUE_IN_TASK
            return
    match.lacking.append(name)
    match.score += VALUE_LACKING
