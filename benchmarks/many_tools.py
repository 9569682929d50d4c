"""How often the planner is shown the tools that a query needs, of 250 on 28 servers.

The tools and the queries are synthetic and model-written. The embedder is the real one. The
baseline spends the same budget with no query, on the tools in their listed order.
"""

import re
from pathlib import Path
from statistics import fmean
from typing import Any

from spin_dspy.modules.catalogue import TOOL_CHARACTERS, describe
from spin_dspy.plan.agents import Agent

SOURCE = Path(__file__).with_suffix(".txt")
BUDGETS = (TOOL_CHARACTERS, 4_000, 1_500)


def read_source() -> tuple[list[Agent], list[tuple[str, list[str]]]]:
    servers: dict[str, dict[str, Any]] = {}
    queries = []
    for line in SOURCE.read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            tools = servers[line.strip("[]")] = {}
        elif tool := re.fullmatch(r"(\w+)\((.*?)\): (.+)", line):
            tools[tool[1]] = {"required": re.findall(r"\w+", tool[2]), "description": tool[3]}
        elif line.startswith("? "):
            needed, query = line[2:].split(" | ")
            queries.append((query, needed.split()))
    return [Agent(name, tools=tools) for name, tools in servers.items()], queries


def shown(text: str) -> tuple[set[str], set[str]]:
    """The tools that a description names, and those of them that it explains."""
    explained = set(re.findall(r"^  (\w+)\(", text, re.MULTILINE))
    listed = ", ".join(re.findall(r"^  Other tools: (.+)", text, re.MULTILINE))
    return explained | set(listed.split(", ")), explained


def main() -> None:
    agents, queries = read_source()
    names = {tool for agent in agents for tool in agent.tools}
    needs = sum(len(needed) for _, needed in queries)
    assert all(names.issuperset(needed) for _, needed in queries)
    print(f"{len(names)} tools, {len(agents)} servers, {len(queries)} queries, {needs} needs")
    print(f"Explaining every tool takes {len(describe(agents, budget=10**6)):,} characters.")
    print("budget   order  named  explained  queries, all named  tools explained  longest text")
    for budget in BUDGETS:
        for order in ("by fit", "listed"):
            texts = [describe(agents, q if order == "by fit" else "", budget) for q, _ in queries]
            rows = [(set(n), *shown(text)) for (_, n), text in zip(queries, texts, strict=True)]
            print(
                f"{budget:6}  {order}"
                f"  {sum(len(needed & named) for needed, named, _ in rows) / needs:5.0%}"
                f"  {sum(len(needed & explained) for needed, _, explained in rows) / needs:9.0%}"
                f"  {fmean(needed <= named for needed, named, _ in rows):18.0%}"
                f"  {fmean(len(explained) for _, _, explained in rows):15.0f}"
                f"  {max(map(len, texts)):12}"
            )


if __name__ == "__main__":
    main()
