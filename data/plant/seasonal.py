"""The model behind forecasts, anomalies and trends: a straight line plus a daily profile."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from statistics import fmean, linear_regression, median

from spin_dspy.data.plant.readings import HORIZONS, START, during, history, hours

ANOMALY_DEVIATIONS = 6
TREND_DEVIATIONS = 3
MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class Seasonal:
    slope: float  # per day
    intercept: float
    profile: tuple[float, ...]  # by hour of the day
    deviation: float  # of the readings around the model

    def at(self, time: datetime) -> float:
        return self.intercept + self.slope * _days(time) + self.profile[time.hour]


def _days(time: datetime) -> float:
    return (time - START) / timedelta(days=1)


@cache
def fit(asset: str, sensor: str) -> Seasonal:
    """Fit a sensor's whole history. Medians keep spikes out of the profile and the deviation."""
    series = history(asset, sensor)
    slope, intercept = linear_regression([_days(time) for time in series], list(series.values()))
    rest = {time: value - intercept - slope * _days(time) for time, value in series.items()}
    profile = tuple(median(rest[time] for time in rest if time.hour == hour) for hour in range(24))
    spread = median(abs(value - profile[time.hour]) for time, value in rest.items())
    return Seasonal(slope, intercept, profile, MAD_TO_DEVIATION * spread)


def expected_mean(asset: str, sensor: str, horizon: str) -> float:
    model = fit(asset, sensor)
    return fmean(model.at(time) for time in hours(*HORIZONS[horizon]))


def anomalies(asset: str, sensor: str, period: str) -> list[datetime]:
    model = fit(asset, sensor)
    return [
        time
        for time, value in during(asset, sensor, period).items()
        if abs(value - model.at(time)) > ANOMALY_DEVIATIONS * model.deviation
    ]


def trend(asset: str, sensor: str, period: str) -> tuple[str, float]:
    """Return "rising", "falling" or "steady", and the change per day, anomalies left out."""
    model, series = fit(asset, sensor), during(asset, sensor, period)
    spikes = anomalies(asset, sensor, period)
    times = [time for time in series if time not in spikes]
    days = [_days(time) for time in times]
    slope, _ = linear_regression(days, [series[time] - model.profile[time.hour] for time in times])
    if abs(slope) * (days[-1] - days[0]) < TREND_DEVIATIONS * model.deviation:
        return "steady", slope
    return "rising" if slope > 0 else "falling", slope
