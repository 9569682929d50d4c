"""The bundled synthetic sample: plans that were executed on the example plant."""

from pathlib import Path

SAMPLE = Path(__file__).with_name("sample.jsonl")
