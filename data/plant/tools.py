"""The plant's read-only tools. A docstring is the description that a model reads."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from statistics import correlation, fmean

from spin_dspy.data.plant.assets import (
    ASSETS,
    FAILURE_MODES,
    PlantError,
    assets_in,
    failure_modes_of,
    require_sensor,
)
from spin_dspy.data.plant.readings import during, latest
from spin_dspy.data.plant.seasonal import anomalies, expected_mean, trend
from spin_dspy.data.plant.wording import (
    AssetName,
    Extreme,
    Failure,
    Group,
    Horizon,
    Period,
    Sensor,
    Statistic,
    counted,
    listed,
    measured,
)

STATISTICS: dict[str, Callable[[Iterable[float]], float]] = {
    "average": fmean,
    "highest": max,
    "lowest": min,
}


def list_assets(group: Group) -> str:
    """List the assets of the plant, of an area or of a kind."""
    names = listed(asset.name for asset in assets_in(group))
    if group == "all":
        return f"The plant's assets are {names}."
    return f"The {group} are {names}." if group.islower() else f"The {group} area has {names}."


def list_sensors(asset: AssetName) -> str:
    """List an asset's sensors, and say which area it is in."""
    found = ASSETS[asset]
    return f"The {asset}, in the {found.area} area, has {listed(found.levels)} sensors."


def latest_reading(asset: AssetName, sensor: Sensor) -> str:
    """Get the latest, current reading of a sensor."""
    return f"The latest {sensor} of the {asset} is {measured(latest(asset, sensor), sensor)}."


def reading_statistic(
    asset: AssetName, sensor: Sensor, period: Period, statistic: Statistic
) -> str:
    """Get the average, highest or lowest reading of a sensor in a past period."""
    value = STATISTICS[statistic](during(asset, sensor, period).values())
    return f"The {statistic} {sensor} of the {asset} {period} was {measured(value, sensor)}."


def compare_assets(group: Group, sensor: Sensor, period: Period, extreme: Extreme) -> str:
    """Find which asset had the highest or lowest average of a sensor."""
    means = {}
    for asset in assets_in(group):
        with suppress(PlantError):  # it has no such sensor, or the sensor was offline
            means[asset.name] = fmean(during(asset.name, sensor, period).values())
    if not means:
        raise PlantError(f"None of those assets has {sensor} readings {period}.")
    found = (max if extreme == "highest" else min)(means, key=means.__getitem__)
    value = measured(means[found], sensor)
    return f"The {found} had the {extreme} average {sensor} {period}, at {value}."


SENSOR_TOOLS = (list_assets, list_sensors, latest_reading, reading_statistic, compare_assets)


def forecast(asset: AssetName, sensor: Sensor, horizon: Horizon) -> str:
    """Forecast or predict the future average of a sensor."""
    latest(asset, sensor)  # refuses a sensor that is offline
    value = measured(expected_mean(asset, sensor, horizon), sensor)
    return f"The forecast {sensor} of the {asset} {horizon} is {value}."


def detect_anomalies(asset: AssetName, period: Period) -> str:
    """Detect and count anomalies in an asset's sensors in a past period."""
    found = {}
    for sensor in ASSETS[asset].levels:
        with suppress(PlantError):
            found[sensor] = anomalies(asset, sensor, period)
    times = sorted(time for times in found.values() for time in times)
    text = f"The {asset} had {counted(len(times), 'anomaly', 'anomalies')} {period}"
    if times:
        sensors = listed(sensor for sensor in found if found[sensor])
        text += f", in {sensors}, last seen on {times[-1]:%Y-%m-%d}"
    offline = [sensor for sensor in ASSETS[asset].levels if sensor not in found]
    return text + (f", but its {listed(offline)} sensor was offline." if offline else ".")


def measure_trend(asset: AssetName, sensor: Sensor, period: Period) -> str:
    """Say whether a sensor was rising, falling or steady in a past period."""
    direction, slope = trend(asset, sensor, period)
    rate = "" if direction == "steady" else f", by {measured(abs(slope), sensor)} a day"
    return f"The {sensor} of the {asset} was {direction} {period}{rate}."


def correlate(asset: AssetName, sensor: Sensor, other_sensor: Sensor, period: Period) -> str:
    """Measure the correlation between two sensors of an asset."""
    first, second = during(asset, sensor, period), during(asset, other_sensor, period)
    times = [time for time in first if time in second]
    value = correlation([first[time] for time in times], [second[time] for time in times])
    pair = f"{sensor} and {other_sensor}"
    return f"The correlation of {pair} on the {asset} {period} was {value:.2f}."


def condition_summary(asset: AssetName, period: Period) -> str:
    """Summarise an asset's overall condition."""
    findings = []
    for sensor in ASSETS[asset].levels:
        try:
            direction, _ = trend(asset, sensor, period)
            count = len(anomalies(asset, sensor, period))
        except PlantError:
            findings.append(f"the {sensor} sensor was offline")
            continue
        if direction != "steady":
            findings.append(f"{sensor} was {direction}")
        if count:
            findings.append(f"{sensor} had {counted(count, 'anomaly', 'anomalies')}")
    if not findings:
        return f"The {asset} was in good condition {period}: steady, with no anomalies."
    return f"The {asset} needed attention {period}: {listed(findings)}."


ANALYTICS_TOOLS = (forecast, detect_anomalies, measure_trend, correlate, condition_summary)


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


FAILURE_TOOLS = (list_failure_modes, sensors_for_failure, failures_for_sensor, find_remedy)
