"""A tool, as the modules that choose among tools see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from referencing import Registry

MAX_PROBLEM = 300


@dataclass(frozen=True)
class Tool:
    """`call(args)` may be sync or async. A tool has side effects unless it says otherwise."""

    name: str
    description: str
    schema: Mapping[str, Any]
    call: Callable[[dict[str, Any]], Any]
    read_only: bool = False

    @property
    def arguments(self) -> Mapping[str, Any]:
        return self.schema.get("properties", {})

    @property
    def required(self) -> list[str]:
        return [name for name in self.arguments if name in self.schema.get("required", ())]

    def problems(self, args: Mapping[str, Any]) -> list[str]:
        """How the arguments break the schema. An empty registry fetches no remote `$ref`."""
        schema = dict(self.schema)
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        return [
            ": ".join([*map(str, error.path), error.message[:MAX_PROBLEM]])
            for error in validator.iter_errors(dict(args))
        ]
