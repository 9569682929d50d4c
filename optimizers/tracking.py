"""Logging a compile to MLflow: a parent run, and a child run for each variant."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import cycle
from typing import Any

from spin_dspy.analysis.curve import curve_figure
from spin_dspy.data.runs import Run
from spin_dspy.data.splits import fingerprint
from spin_dspy.mlflow_store import (
    KIND_TAG,
    PROGRAM_ARTIFACT,
    PROMPT_ARTIFACT,
    open_tracking,
    store_errors,
)
from spin_dspy.modules.prompted import Prompted
from spin_dspy.optimizers.calls import Call
from spin_dspy.optimizers.evaluation import Row
from spin_dspy.optimizers.options import GATE, Options
from spin_dspy.optimizers.report import Compiled, Trial

REGISTERED_MODEL = "spin-dspy"
TRACES_PER_VARIANT = 20
# Left to itself, MLflow often draws several variants in one colour.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#999999")


class Tracker:
    """An open parent run."""

    def __init__(self, run_id: str, params: dict[str, Any], traces: bool) -> None:
        self.run_id, self.params, self.traces = run_id, params, traces

    def log(self, compiled: Compiled) -> str:
        """Log everything, register the program, and return its address in the registry."""
        import mlflow

        with store_errors():
            for trial, colour in zip(compiled.trials, cycle(COLOURS), strict=False):
                self._log_trial(trial, colour, chosen=trial.variant.name == compiled.chosen)
            mlflow.set_tag("chosen", compiled.chosen)
            mlflow.log_dict(compiled.program.dump_state(), PROGRAM_ARTIFACT)
            mlflow.log_metrics({**asdict(compiled.usage), "seconds": compiled.seconds})
            _log_rows(compiled.table, "table.json")
            if evidence := compiled.evidence:
                mlflow.log_metrics(_numbers(evidence.measures, "test_"))
                for name, (low, high) in evidence.intervals.items():
                    mlflow.log_metrics({f"test_{name}_low": low, f"test_{name}_high": high})
                _log_rows(evidence.by_source, "by_source.json")
                _log_rows(evidence.wrong_stops, "wrong_stops.json")
                figure = curve_figure(
                    evidence.curve, evidence.measures, evidence.baselines, evidence.synthetic
                )
                mlflow.log_figure(figure, "curve.png")
            if compiled.baseline:
                mlflow.log_dict(compiled.baseline, "baseline.json")
            client = mlflow.MlflowClient()
            if not client.search_registered_models(f"name = '{REGISTERED_MODEL}'"):
                client.create_registered_model(REGISTERED_MODEL)
            source = mlflow.get_artifact_uri()
            version = client.create_model_version(REGISTERED_MODEL, source, self.run_id)
        return f"models:/{REGISTERED_MODEL}/{version.version}"

    def _log_trial(self, trial: Trial, colour: str, chosen: bool) -> None:
        import mlflow

        variant, module = trial.variant, trial.variant.module
        tags = {KIND_TAG: "variant", "chosen": str(chosen).lower(), "mlflow.runColor": colour}
        with mlflow.start_run(run_name=variant.name, nested=True, tags=tags) as run:
            mlflow.log_params({**self.params, "optimizer": variant.name, **variant.settings})
            usage = sum((call.usage for call in trial.calls), variant.usage)
            seconds = sum(call.seconds for call in trial.calls)
            mlflow.log_metrics({**_numbers(trial.figures), **asdict(usage), "seconds": seconds})
            mlflow.log_dict(trial.program.dump_state(), PROGRAM_ARTIFACT)
            if isinstance(module, Prompted):
                mlflow.log_dict(module.state().model_dump(include={"demos", "pool"}), "demos.json")
            if not (trial.calls and trial.calls[0].prompt):
                return  # a user's module may call no model
            # Every variant's first call is about the same input, so their prompts can be compared.
            prompt = trial.calls[0].prompt
            text = "\n".join(f"[{turn['role']}]\n{turn['content']}\n" for turn in prompt)
            mlflow.log_text(text, PROMPT_ARTIFACT)
            template = [*prompt[:-1], {"role": "user", "content": "{{inputs}}"}]
            version = mlflow.genai.register_prompt(
                re.sub(
                    r"[^\w.-]+", "-", f"spin-{self.params['module']}-{variant.name}", flags=re.A
                ),
                template,
            )
            mlflow.MlflowClient().link_prompt_version_to_run(run.info.run_id, version)
            if self.traces:
                for call in trial.calls[:TRACES_PER_VARIANT]:
                    self._log_trace(call, run.info.run_id)
                mlflow.flush_trace_async_logging()

    def _log_trace(self, call: Call, run_id: str) -> None:
        """Autologging would also record a provider's errors, which can quote the key."""
        import mlflow

        tokens = (call.usage.tokens_sent, call.usage.tokens_received)
        usage = {"input_tokens": tokens[0], "output_tokens": tokens[1], "total_tokens": sum(tokens)}
        span = mlflow.start_span_no_context(
            self.params["module"],
            "CHAT_MODEL",
            inputs={"messages": call.prompt},
            metadata={"mlflow.sourceRun": run_id},
            start_time_ns=int(call.started * 1e9),
        )
        span.set_attribute("mlflow.chat.tokenUsage", usage)
        failed = call.prediction is None
        span.end(
            {"reply": call.reply, **({} if call.prediction is None else call.prediction.toDict())},
            status="ERROR" if failed else "OK",
            end_time_ns=int((call.started + call.seconds) * 1e9),
        )


@contextmanager
def tracked(runs: Sequence[Run], options: Options, traces: bool = True) -> Iterator[Tracker]:
    """Open the parent run first, so that a dead server is noticed before any call is paid for."""
    open_tracking()
    import mlflow

    synthetic = any(run.synthetic for run in runs)
    params = {
        "module": options.module,
        "lm": options.lm.model,
        "teacher": options.teacher and options.teacher.model,
        "risk": options.risk,
        "max_calls": options.budget,
        "gate": bool(options.gate),
        "call_price": options.call_price,
        "simulator": options.simulator_mode,
        "data_fingerprint": fingerprint(runs),
        "runs": len(runs),
        "synthetic": synthetic,
    }
    name = f"compile {options.module}" + " (synthetic data)" * synthetic
    with store_errors(), mlflow.start_run(run_name=name, tags={KIND_TAG: "compile"}) as run:
        mlflow.log_params({**params, "optimizers": " ".join(options.variants) or GATE})
        yield Tracker(run.info.run_id, params, traces)


def _numbers(figures: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    return {prefix + name: value for name, value in figures.items() if isinstance(value, float)}


def _log_rows(rows: list[Row], artifact: str) -> None:
    import mlflow

    if rows:
        mlflow.log_table({name: [row.get(name) for row in rows] for name in rows[0]}, artifact)
