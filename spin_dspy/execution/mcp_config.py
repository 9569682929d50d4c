"""The `mcpServers` file that most MCP clients share."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from spin_dspy.errors import InputError, first_fault
from spin_dspy.files import MEGABYTE, read_text

MAX_SERVERS = 200
SHORTEST_SECRET = 8
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class Server(BaseModel):
    """A command to start, or a URL to reach. Other clients' keys are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""
    description: str = ""
    _from_environment: list[str] = []

    def redact(self, text: str) -> str:
        """Servers quote a rejected key in their errors, and errors go into the journal."""
        tokens = [value.rpartition(" ")[2] for value in self.headers.values()]
        written = (self.url, *self.env.values(), *self.headers.values())
        for secret in (*written, *tokens, *self._from_environment):
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text


def read_servers(config: str | Path | Mapping[str, Any]) -> dict[str, Server]:
    """The enabled servers of a file, or of its content, by name."""
    source = "MCP configuration" if isinstance(config, Mapping) else str(config)
    content = config if isinstance(config, Mapping) else read_json(Path(config), MEGABYTE)
    listed = None
    if isinstance(content, Mapping):
        listed = content.get("mcpServers", content.get("servers"))
    if not isinstance(listed, Mapping):
        raise InputError(f'{source}: expected {{"mcpServers": {{"NAME": {{"command": ...}}}}}}')
    if len(listed) > MAX_SERVERS:
        raise InputError(f"{source}: more than the limit of {MAX_SERVERS} servers")
    servers = {
        name.strip(): _server(f"{source}: server {name!r}", entry)
        for name, entry in listed.items()
        if not (isinstance(entry, Mapping) and entry.get("disabled") is True)
    }
    if not servers:
        raise InputError(f"{source}: no server is listed and enabled")
    return servers


def read_json(path: Path, limit: int) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from error
    except RecursionError as error:
        raise InputError(f"{path}: nested too deeply") from error


def _server(place: str, entry: Any) -> Server:
    if not isinstance(entry, Mapping):
        raise InputError(f'{place} must be an object with "command" or "url"')
    known = {k: v for k, v in entry.items() if k in Server.model_fields and v is not None}
    filled: list[str] = []
    try:
        server = Server(**{key: _expanded(place, value, filled) for key, value in known.items()})
    except ValidationError as error:
        # Pydantic's own message would quote the value, which may be a key.
        raise InputError(f"{place}: {first_fault(error)}") from None
    if bool(server.command) == bool(server.url):
        raise InputError(f'{place} needs either "command" or "url"')
    if server.type.lower() == "sse":
        raise InputError(f"{place}: SSE is not supported; use stdio or streamable HTTP")
    if server.url and not server.url.lower().startswith(("http://", "https://")):
        raise InputError(f"{place}: the url must start with http:// or https://")
    server._from_environment = filled
    return server


def _expanded(place: str, value: Any, filled: list[str]) -> Any:
    """Fill in `${NAME}` and `${NAME:-default}` from the environment, and add each to `filled`."""

    def lookup(match: re.Match[str]) -> str:
        found = os.environ.get(match[1], match[2])
        if found is None:
            raise InputError(f"{place}: the environment variable {match[1]} is not set")
        filled.append(found)
        return found

    def expand(item: Any) -> Any:
        return _VARIABLE.sub(lookup, item) if isinstance(item, str) else item

    if isinstance(value, list):
        return [expand(item) for item in value]
    if isinstance(value, Mapping):
        return {key: expand(item) for key, item in value.items()}
    return expand(value)
