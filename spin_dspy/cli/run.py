"""`spin-dspy run`: plan a query, execute it over MCP and answer it."""

import argparse
import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spin_dspy.cli.options import add_model_arguments, at_least, model_from
from spin_dspy.cli.output import note, print_json, print_table, say
from spin_dspy.clipping import clip_with_note
from spin_dspy.data.context import as_context
from spin_dspy.data.readers.journal import read_history
from spin_dspy.errors import InputError
from spin_dspy.execution.journal import JOURNALS, find_journal
from spin_dspy.execution.records import LiveRecord
from spin_dspy.execution.resuming import Happened
from spin_dspy.execution.scheduler import Limits
from spin_dspy.files import MEGABYTE, read_text
from spin_dspy.plan.agents import Agent

if TYPE_CHECKING:
    from spin_dspy.execution.answering import Answer
    from spin_dspy.program import Spin

LINE_LENGTH = 200
REPLY_FLAGS = "--happened, --did-not-happen and --skip"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("query", nargs="?", default="", metavar="QUERY")
    add("--program", metavar="FILE", help="a compiled program (default: the shipped one)")
    add("--mcp", type=Path, metavar="FILE", help="an mcpServers file (default: the example plant)")
    add("--draft", type=Path, metavar="FILE", help="another planner's plan for the query")
    add("--context", type=Path, metavar="FILE", help="earlier turns: text, or JSON chat messages")
    each_step: dict[str, Any] = {"action": "append", "default": [], "type": int, "metavar": "STEP"}
    add("--always-run", help="run this step of the draft even after a failure", **each_step)
    add("--dry-run", action="store_true", help="show the plan and its cut, and call no tool")
    add("--resume", metavar="ID", help="go on with an interrupted run")
    add("--no-stop", action="store_true", help="execute the whole plan")
    add("--no-questions", action="store_true", help="never ask for what the query lacks")
    add("--journals", type=Path, default=JOURNALS, metavar="FOLDER", help="default: %(default)s")
    add("--trace", action="store_true", help="record the run as an MLflow trace")
    add_step_arguments(parser)
    add = parser.add_argument_group("with --resume, for a side effect in doubt").add_argument
    each_output: dict[str, Any] = {**each_step, "type": _happened, "metavar": "STEP=OUTPUT"}
    add("--happened", help="use this output", **each_output)
    add("--did-not-happen", help="run it", **each_step)
    add("--skip", help="leave it out, with the steps that need it", **each_step)
    add_model_arguments(parser)


def _happened(text: str) -> tuple[int, Happened]:
    number, equals, output = text.partition("=")
    if not equals or not number.strip().isdecimal():
        raise argparse.ArgumentTypeError("give the step and its output, as in 2='Order 7 is open'")
    return int(number), Happened(output)


def add_step_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    at_once = "steps at a time (default: %(default)s)"
    limit = "time limit of a step (default: %(default)g)"
    add("--concurrency", type=at_least(int, 1), metavar="N", help=at_once)
    add("--step-timeout", type=at_least(float, 0.1), metavar="SECONDS", help=limit)
    parser.set_defaults(concurrency=Limits.concurrency, step_timeout=Limits.timeout)


def run(arguments: argparse.Namespace) -> int:
    replies = _replies(arguments)
    _check(arguments, replies)
    draft = read_text(arguments.draft, 20 * MEGABYTE) if arguments.draft else None
    context = _read_context(arguments.context) if arguments.context else ""
    from spin_dspy.data.plant.config import mcp_config
    from spin_dspy.execution.answering import TOO_SMALL
    from spin_dspy.execution.mcp import mcp_agents
    from spin_dspy.lm.small import is_small
    from spin_dspy.loading import load

    spin = load(arguments.program, lm=model_from(arguments))
    with spin.model():
        if draft is None and not arguments.resume and is_small():
            raise InputError(TOO_SMALL.format(lm="--lm with a capable model", draft="--draft FILE"))
    if not arguments.mcp:
        note("No --mcp file was given, so this is the example plant, whose data is synthetic.")
    if arguments.trace:
        from spin_dspy.mlflow_store import open_tracking

        open_tracking()
    with mcp_agents(arguments.mcp or mcp_config()) as agents:
        if arguments.dry_run:
            return _show_plan(spin, agents, draft, context, arguments)
        result = spin.run(
            query=arguments.query,
            agents=agents,
            draft=draft,
            context=context,
            always_run=arguments.always_run,
            stop=not arguments.no_stop,
            clarify=not arguments.no_questions,
            ask=_ask,
            concurrency=arguments.concurrency,
            timeout=arguments.step_timeout,
            on_step=_show_step,
            journals=arguments.journals,
            resume=arguments.resume,
            confirm=lambda step: replies[step.number] if step.number in replies else _confirm(step),
            synthetic=not arguments.mcp,
            trace=arguments.trace,
        )
    if arguments.json:
        print_json(_as_json(result))
    else:
        say(result.question or result.answer or "")
    return 0 if result.found else 1


def _read_context(path: Path) -> str:
    text = read_text(path, 20 * MEGABYTE)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower().startswith(".json"):
            raise InputError(f"{path}: not one JSON value: {error}") from error
        return as_context(text)
    if isinstance(content, dict):
        content = content.get("messages", content)  # as in a request to a model
    elif not isinstance(content, list):
        content = text  # a reply such as 42 happens to be JSON too
    try:
        return as_context(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _replies(arguments: argparse.Namespace) -> dict[int, Happened | bool]:
    """What the flags say of each side effect in doubt."""
    said = [*arguments.happened, *((number, True) for number in arguments.did_not_happen)]
    said += [(number, False) for number in arguments.skip]
    replies = dict(said)
    if len(replies) < len(said):
        raise InputError(f"name each step only once among {REPLY_FLAGS}")
    return replies


def _check(arguments: argparse.Namespace, replies: Collection[int]) -> None:
    if not arguments.resume:
        if replies:
            raise InputError(f"{REPLY_FLAGS} go with --resume ID")
        if not arguments.query.strip():
            raise InputError("give a QUERY, or --resume ID")
        return
    if arguments.dry_run or arguments.draft or arguments.no_stop:
        raise InputError("a resumed run keeps its plan: leave out --dry-run, --draft and --no-stop")
    history = read_history(find_journal(arguments.journals, arguments.resume))
    if not history.header.synthetic and not arguments.mcp:
        raise InputError("that run was not on the example plant: pass its --mcp file")
    records = [LiveRecord(**history.fields_of(step)) for step in history.steps]
    unsettled = [r.number for r in records if r.state == "running" or r.timed_out]
    if strays := set(replies).difference(unsettled):
        raise InputError(f"step {min(strays)} is not in doubt: it was not cut short or timed out")


def _reply(question: str) -> str | None:
    note(question)
    return (sys.stdin.readline() if sys.stdin else "").strip() or None


def _ask(question: str) -> str | None:
    if (reply := _reply(question)) is None:
        note("No reply came. Put it in the query, or pass --no-questions.")
    return reply


def _confirm(step: LiveRecord) -> Happened | bool:
    note(f"Step {step.number} ({step.agent}: {step.task}) may have had its effect. Run it again?")
    reply = _reply("y: it did not happen, so run it.  n: skip it.  h OUTPUT: it happened.")
    word, _, output = (reply or "").partition(" ")
    if word.lower() in ("h", "happened") and output:
        return Happened(output.strip())
    if output or word.lower() not in ("y", "yes", "n", "no"):
        raise InputError(f"nothing was run: resume again and reply, or pass one of {REPLY_FLAGS}")
    return word.lower().startswith("y")


def _show_step(record: LiveRecord) -> None:
    detail = {
        "running": f"{record.agent}: {record.task}",
        "done": f"{record.tool}: {record.text}",
    }.get(record.state, record.error or "")
    # On one line, so that an output cannot pass for another step's.
    line = " ".join(clip_with_note(detail, LINE_LENGTH).split())
    note(f"step {record.number}  {record.state:<7}  {line}")


def _show_plan(
    spin: "Spin",
    agents: list[Agent],
    draft: str | None,
    context: str,
    arguments: argparse.Namespace,
) -> int:
    from spin_dspy.execution.answering import Answer, plan_run

    by_name = {agent.name: agent for agent in agents}
    stop = not arguments.no_stop
    header = plan_run(spin, arguments.query, by_name, draft, stop, context, arguments.always_run)
    records = [LiveRecord(**dict(step)) for step in header.plan.steps]
    for number, reason in header.reasons.items():
        records[number - 1] = records[number - 1].changed(state="skipped", error=reason)
    if arguments.json:
        print_json(_as_json(Answer(header.query, list(records), synthetic=not arguments.mcp)))
    else:
        rows = [
            (r.number, r.state, r.agent, r.task, " ".join(map(str, r.depends_on))) for r in records
        ]
        columns = ["step", "state", "agent", "task", "needs"]
        print_table("The plan; no tool was called", columns, rows)
        for number, reason in header.reasons.items():
            say(f"step {number} is skipped: {reason}")
    return 0


def _as_json(result: "Answer") -> dict[str, Any]:
    fields = ["id", "query", "synthetic", "question", "answer", "found", "cites"]
    fields += ["actions_done", "actions_undone"]
    left_out = {"grade", "tokens", "acts", "plan"}
    steps = [step.model_dump(mode="json", exclude=left_out) for step in result.steps]
    return {**{name: getattr(result, name) for name in fields}, "steps": steps}
