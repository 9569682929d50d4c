"""The time series agent's tools."""

from contextlib import suppress
from statistics import correlation

from spin_dspy.data.plant.arguments import AssetName, Horizon, Period, Sensor
from spin_dspy.data.plant.assets import ASSETS, PlantError
from spin_dspy.data.plant.phrases import counted, listed, measured
from spin_dspy.data.plant.readings import during, latest
from spin_dspy.data.plant.seasonal import anomalies, expected_mean, trend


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


TOOLS = (forecast, detect_anomalies, measure_trend, correlate, condition_summary)
