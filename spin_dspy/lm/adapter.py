"""The adapter under which every module runs: whole, well-formed fields or a `ModelError`."""

import asyncio
from collections.abc import Iterator
from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError, LMError

from spin_dspy.errors import ModelError
from spin_dspy.lm.embedded.compact import CompactAdapter, fields_schema, reply_schema
from spin_dspy.lm.escaping import Escaper
from spin_dspy.lm.exchange import BadReply, Exchange, as_outage
from spin_dspy.lm.replies import fault_in
from spin_dspy.lm.server import default_options, settings_of, token_limit
from spin_dspy.lm.small import is_small
from spin_dspy.lm.usage import active_meters

Values = dict[str, Any]


def _held_to(schema: Values, exact: Values) -> Values:
    if exact:
        schema = {**schema, "properties": schema["properties"] | exact}
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return {"response_format": form}


class SpinAdapter(dspy.Adapter):
    """Picks the prompt format, unless the user has `chosen` one, and retries a bad reply once.

    A predictor's config may list `needed_fields`. A model with a grammar then writes only those,
    which is several times quicker, and the other outputs take their defaults. It may also give
    `field_schemas`, which say more than the signature can, such as "a verdict for each of 4 steps".
    A server that can enforce a schema is then held to it from the first try.
    """

    def __init__(self, chosen: dspy.Adapter | None = None) -> None:
        super().__init__()
        self.chosen = chosen

    def __call__(
        self,
        lm: dspy.BaseLM,
        lm_kwargs: Values,
        signature: type[dspy.Signature],
        demos: list[Values],
        inputs: Values,
    ) -> list[Values]:
        exchange, escaper = Exchange(lm), Escaper(signature)
        demos, inputs = escaper.escape(demos), escaper.escape(inputs)
        config = default_options(lm) | lm_kwargs
        for adapter, options in self._attempts(exchange, config, signature):
            try:
                with dspy.context(adapter=adapter):  # DSPy's DummyLM replies in its format
                    outputs = adapter(exchange, dict(options), signature, demos, inputs)
                # The last replies, since a user's adapter may have made a try of its own first.
                for reply, parsed in zip(exchange.replies[-len(outputs) :], outputs, strict=False):
                    if fault := fault_in(reply, parsed, signature, adapter):
                        raise BadReply(f"{lm.model}: {fault}")
            except BadReply as error:
                bad_reply = error
            except AdapterParseError:
                fields = ", ".join(signature.output_fields)
                bad_reply = BadReply(f"{lm.model}: the reply did not hold the fields {fields}")
            except (ModelError, LMError, ImportError) as error:
                outage = as_outage(error, lm)
                for meter in active_meters():
                    meter.outage = outage
                raise outage from None
            else:
                exchange.keep()
                for meter in active_meters():
                    meter.answered += 1
                    meter.second_tries += exchange.calls - len(outputs)
                return escaper.restore(outputs)
            exchange.forget()
        for meter in active_meters():
            meter.bad_replies.append(bad_reply)
        raise bad_reply

    async def acall(self, *arguments: Any, **keywords: Any) -> list[Values]:
        return await asyncio.to_thread(self, *arguments, **keywords)

    def _attempts(
        self, lm: Exchange, config: Values, signature: type[dspy.Signature]
    ) -> Iterator[tuple[dspy.Adapter, Values]]:
        """Each adapter to try, with its options."""
        options, outputs = dict(config), signature.output_fields
        needed = options.pop("needed_fields", None) or outputs
        exact = options.pop("field_schemas", {})
        names = [name for name in outputs if name in needed or outputs[name].is_required()]
        if self.chosen:
            yield self.chosen, options
        if is_small(lm):
            yield CompactAdapter(), options | _held_to(reply_schema(signature, names), exact)
            return
        held: Values = {}
        if settings_of(lm).get("api_base") and not self.chosen:
            # vLLM, llama.cpp and Ollama can enforce a schema, but DSPy does not know that they can.
            held = _held_to(fields_schema(signature, names if exact else list(outputs)), exact)
        first, second = (held, {}) if exact else ({}, held)
        if not self.chosen:
            # XML would turn the numbers and lists in tool arguments into text.
            free_form = any("dict" in str(field.annotation) for field in outputs.values())
            xml = dspy.XMLAdapter(use_json_adapter_fallback=False)
            yield dspy.JSONAdapter() if free_form or first else xml, options | first
        if lm.cut_off_at:
            options |= token_limit(lm.model, 2 * lm.cut_off_at)
        yield self.chosen or dspy.JSONAdapter(), options | second
