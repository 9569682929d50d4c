import gzip
import json

import pytest

from spin_dspy.scorers.linear.gate import Gate
from spin_dspy.scorers.linear.outputs import OutputGate
from support.released import V1

GATE, OUTPUT_GATE = json.loads(gzip.decompress((V1 / "gates.json.gz").read_bytes()))


@pytest.fixture(scope="session")
def gate():
    """As version 1 fitted it to `plant_runs`."""
    return Gate.model_validate(GATE)


@pytest.fixture(scope="session")
def output_gate():
    # These plans are so easy that the calibrated threshold is near 0; real ones give about this.
    return OutputGate.model_validate(OUTPUT_GATE | {"covered_threshold": 0.6})
