"""The errors that callers are meant to catch. Each kind has its own exit status."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


def first_fault(error: "ValidationError", whole: str = "") -> str:
    """Say which field is wrong and why. `whole` names the value where no one field is."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or whole}: {first['msg']}"


def without_login(text: str) -> str:
    """Take the user and password out of any URL in a message."""
    return re.sub(r"://[^/\s]+@", "://", text)


class SpinError(Exception):
    """The work was done and came out badly, as when no valid plan was found."""

    exit_status = 1


class InputError(SpinError, ValueError):
    """A file, argument or setting cannot be used. The message names it and the cause."""

    exit_status = 2


class ModelError(SpinError):
    """A model could not be reached, refused the call, or gave an unusable reply."""

    exit_status = 3
