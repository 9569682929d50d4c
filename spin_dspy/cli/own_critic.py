"""A user's own critic, from a Python file named on the command line."""

import runpy
import sys
from pathlib import Path
from typing import Any

from spin_dspy.errors import InputError


def critic_in(path: Path) -> Any:
    """Run the file, and return what it calls `critic`."""
    sys.path.append(str(path.resolve().parent))  # so that it can import the files beside it
    try:
        names = runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:  # whatever the user's code raises
        raise InputError(f"{path}: {type(error).__name__}: {error}") from error
    if "critic" not in names:
        raise InputError(f"{path}: it must set `critic`, as in critic = MyCritic()")
    return names["critic"]
