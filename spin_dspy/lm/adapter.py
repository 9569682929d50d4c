"""The adapter under which every module runs: whole, well-formed fields or a `ModelError`."""

import asyncio
from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError, LMError, LMInvalidRequestError

from spin_dspy.errors import ModelError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.embedded.compact import CompactAdapter, fields_schema, reply_schema
from spin_dspy.lm.exchange import BadReply, Exchange, as_outage
from spin_dspy.lm.usage import active_meters

Values = dict[str, Any]
Attempt = tuple[dspy.Adapter, Values]


def _held_to(schema: Values) -> Values:
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return {"response_format": form}


def _attempts(lm: dspy.BaseLM, options: Values, signature: type[dspy.Signature]) -> list[Attempt]:
    needed = options.pop("needed_fields", None)
    if capabilities(lm).grammar:
        schema = reply_schema(signature, needed or list(signature.output_fields))
        return [(CompactAdapter(), options | _held_to(schema))]
    # XML would turn the numbers and lists in tool arguments into text.
    free_form = any("dict" in str(field.annotation) for field in signature.output_fields.values())
    first = dspy.JSONAdapter() if free_form else dspy.XMLAdapter(use_json_adapter_fallback=False)
    limit = options.get("max_tokens") or lm.kwargs.get("max_tokens")
    second = options | ({"max_tokens": 2 * limit} if limit else {})
    if lm.kwargs.get("api_base"):
        # vLLM, llama.cpp and Ollama can enforce a schema, but DSPy does not know that they can.
        second |= _held_to(fields_schema(signature, list(signature.output_fields)))
    return [(first, options), (dspy.JSONAdapter(), second)]


class SpinAdapter(dspy.Adapter):
    """Picks the prompt format for the model, and tries once more after a bad reply.

    A predictor's config may list `needed_fields`. The embedded model then writes only those,
    which is several times quicker, and the other outputs take their defaults.
    """

    def __call__(
        self,
        lm: dspy.BaseLM,
        lm_kwargs: Values,
        signature: type[dspy.Signature],
        demos: list[Values],
        inputs: Values,
    ) -> list[Values]:
        for tried, (adapter, options) in enumerate(_attempts(lm, dict(lm_kwargs), signature)):
            exchange = Exchange(lm)
            try:
                outputs = adapter(exchange, options, signature, demos, inputs)
            except BadReply as error:
                bad_reply = error
            except LMInvalidRequestError as error:
                bad_reply = BadReply(str(as_outage(error, lm)))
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
                    meter.second_tries += tried
                return outputs
        for meter in active_meters():
            meter.bad_replies.append(bad_reply)
        raise bad_reply

    async def acall(self, *arguments: Any, **keywords: Any) -> list[Values]:
        return await asyncio.to_thread(self, *arguments, **keywords)
