"""A plain function in place of a model, for unit tests."""

import json
import re

import dspy
from dspy.lm15 import Message, Response, Usage


def reply_to(script, system, user):
    """Read a prompt in DSPy's XML or JSON format, and answer in the same one."""
    outputs_part = system.split("Your output fields are:")[1]
    names = re.findall(r"^\d+\. `(\w+)`", outputs_part, re.MULTILINE)
    if "[[ ## " in user:
        user = user.split("\n\nRespond with a JSON object")[0]
        parts = re.split(r"\[\[ ## (\w+) ## \]\]\n?", user)[1:]
        inputs = {name: text.strip() for name, text in zip(parts[::2], parts[1::2], strict=True)}
        return json.dumps(script(inputs, names))
    user = user.split("Output format (replace placeholders):")[0]
    inputs = dict(re.findall(r"^<(\w+)>\n(.*?)\n</\1>", user, re.MULTILINE | re.DOTALL))
    outputs = script(inputs, names)
    return "\n".join(
        dspy.XMLAdapter._value_to_xml(outputs[name], name) for name in names if name in outputs
    )


class ScriptedEngine:
    def __init__(self, script):
        self.script = script

    def __deepcopy__(self, memo):
        return self

    def complete(self, request):
        text = reply_to(self.script, request.system, request.messages[-1].text)
        return Response(None, request.model, Message.assistant(text), "stop", Usage(100, 10))


def scripted(script, name="scripted/model"):
    """`script(inputs, output_names)` returns the output fields."""
    return dspy.LM(name, engine=ScriptedEngine(script), cache=False, num_retries=0)
