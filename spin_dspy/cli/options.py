"""Arguments that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from spin_dspy.cli.output import note
from spin_dspy.errors import InputError

if TYPE_CHECKING:
    import dspy

    from spin_dspy.data.runs import Run


def at_least(kind: type[int] | type[float], minimum: float) -> Callable[[str], float]:
    """An argparse type for a number with a lower bound."""

    def number(text: str) -> float:
        if not (value := kind(text)) >= minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return value

    return number


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lm", metavar="MODEL", help="embedded, or a DSPy model: PROVIDER/MODEL")
    parser.add_argument("--api-base", metavar="URL", help="an OpenAI-compatible server for --lm")
    parser.add_argument(
        "--timeout",
        type=at_least(float, 0.1),
        default=60.0,
        metavar="SECONDS",
        help="how long to wait for one reply (default: 60)",
    )


def model_from(arguments: argparse.Namespace, cache: bool = False) -> "dspy.LM | None":
    if not arguments.lm:
        if arguments.api_base:
            raise InputError("--api-base needs --lm, the model's name on that server")
        return None
    from spin_dspy.lm.models import choose_model

    return choose_model(arguments.lm, arguments.api_base, cache, arguments.timeout)


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOGS", help="files or folders")
    parser.add_argument(
        "--outcomes",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="labels for the runs, as JSON Lines or CSV; may be repeated",
    )
    parser.add_argument("--strict", action="store_true", help="make a skipped file an error")


def runs_from(arguments: argparse.Namespace) -> "list[Run]":
    from spin_dspy.data.logs import read_logs

    logs = read_logs(arguments.logs, arguments.outcomes, arguments.strict)
    for line in logs.summary():
        note(line)
    return logs.runs


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=at_least(int, 1),
        default=1,
        metavar="N",
        help="model calls at a time (default: 1)",
    )
