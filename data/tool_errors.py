"""Errors that a tool reports inside an output that claims success."""

from pydantic_core import from_json

# What MCP servers put in place of a result when a tool raises or does not exist.
_SERVER_ERRORS = ("Error executing tool", "Error calling tool", "Unknown tool:")
_NO_ERROR = ("", "none", "null")


def hidden_error(output: object) -> str | None:
    """Return the error in a tool's output (text, or decoded JSON), or `None` if it has none.

    >>> hidden_error('{"error": "no such pump"}')
    'no such pump'
    >>> hidden_error('{"error": null, "readings": []}') is None
    True
    """
    if isinstance(output, str):
        text = output.lstrip()
        if text.startswith(_SERVER_ERRORS):
            return text.rstrip()
        if 'rror"' not in text or not text.startswith(("{", "[")):
            return None  # spares decoding nearly every output
        try:
            output = from_json(text)
        except ValueError:
            return None
    # A tool that returns a list wraps its error in one. A row with other columns is data.
    if isinstance(output, list) and len(output) == 1 and _holds_only_an_error(output[0]):
        output = output[0]
    if not isinstance(output, dict):
        return None
    if output.get("isError") is True:
        return str(output.get("content") or "the tool reported an error")
    return _message(output.get("error"))


def _holds_only_an_error(item: object) -> bool:
    return isinstance(item, dict) and (item.keys() == {"error"} or "isError" in item)


def _message(error: object) -> str | None:
    if isinstance(error, dict) and error:
        return str(error.get("message") or error)
    if isinstance(error, str) and error.strip().casefold() not in _NO_ERROR:
        return error
    # A number under "error" is a measurement, such as a forecast's, and not a failure.
    return "the tool reported an error" if error is True else None
