"""The sensor agent's tools. In every tool module, a docstring is the description a model reads."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from statistics import fmean

from spin_dspy.data.plant.arguments import AssetName, Extreme, Group, Period, Sensor, Statistic
from spin_dspy.data.plant.assets import ASSETS, PlantError, assets_in
from spin_dspy.data.plant.phrases import listed, measured
from spin_dspy.data.plant.readings import during, latest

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


TOOLS = (list_assets, list_sensors, latest_reading, reading_statistic, compare_assets)
