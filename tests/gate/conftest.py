import pytest

from spin_dspy.optimizers.gate_training import GateTrainer, output_gate_from
from support.gate_runs import plant_runs


@pytest.fixture(scope="session")
def trainer():
    return GateTrainer(plant_runs())


@pytest.fixture(scope="session")
def gate(trainer):
    return trainer.fit()


@pytest.fixture(scope="session")
def scored(trainer):
    return trainer.out_of_fold()


@pytest.fixture(scope="session")
def output_gate(scored):
    # These plans are so easy that the calibrated threshold is near 0; real ones give about this.
    return output_gate_from(scored).model_copy(update={"covered_threshold": 0.6})
