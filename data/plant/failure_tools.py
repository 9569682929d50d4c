"""The failure mode agent's tools."""

from spin_dspy.data.plant.arguments import AssetName, Failure, Sensor
from spin_dspy.data.plant.assets import FAILURE_MODES, failure_modes_of, require_sensor
from spin_dspy.data.plant.phrases import counted, listed


def list_failure_modes(asset: AssetName) -> str:
    """List all the failure modes of an asset."""
    return f"The {asset} can fail by {listed(mode.name for mode in failure_modes_of(asset))}."


def sensors_for_failure(failure: Failure) -> str:
    """Say which sensors reveal a named failure mode."""
    return f"{failure.capitalize()} shows in {listed(FAILURE_MODES[failure].sensors)}."


def failures_for_sensor(asset: AssetName, sensor: Sensor) -> str:
    """Say which failure modes a named sensor of an asset points to."""
    require_sensor(asset, sensor)
    names = listed(mode.name for mode in failure_modes_of(asset) if sensor in mode.sensors)
    return f"Abnormal {sensor} on the {asset} points to {names}."


def find_remedy(failure: Failure) -> str:
    """Say how to fix a failure mode, and how long the repair takes."""
    mode = FAILURE_MODES[failure]
    return f"To fix {failure}, {mode.remedy}, which takes {counted(mode.hours, 'hour')}."


TOOLS = (list_failure_modes, sensors_for_failure, failures_for_sensor, find_remedy)
