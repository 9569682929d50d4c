"""Thirty queries that are not in the sample, with answers computed from the plant's data."""

from collections.abc import Callable
from statistics import correlation, fmean

from spin_dspy.data.plant.assets import ASSETS, FAILURE_MODES, assets_in, failure_modes_of
from spin_dspy.data.plant.checking import Figure, Question
from spin_dspy.data.plant.orders import WorkOrder, seeded_orders
from spin_dspy.data.plant.readings import PERIODS, during, latest
from spin_dspy.data.plant.seasonal import anomalies, expected_mean, trend

_ORDERS = {order.number: order for order in seeded_orders()}


def _ask(query: str, *facts: Figure | str | float) -> Question:
    known = tuple(fact if isinstance(fact, Figure | str) else Figure(fact) for fact in facts)
    return Question(query, known)


def _values(asset: str, sensor: str, period: str) -> list[float]:
    return list(during(asset, sensor, period).values())


def _extreme(pick: Callable[..., str], group: str, sensor: str, period: str) -> str:
    fitted = [asset.name for asset in assets_in(group) if sensor in asset.levels]
    return pick(fitted, key=lambda asset: fmean(_values(asset, sensor, period)))


def _anomaly_count(asset: str, period: str) -> Figure:
    count = sum(len(anomalies(asset, sensor, period)) for sensor in ASSETS[asset].levels)
    return Figure(count, "anomal")


def _causes(asset: str, sensor: str) -> list[str]:
    return [mode.name for mode in failure_modes_of(asset) if sensor in mode.sensors]


def _repair_time(failure: str) -> Figure:
    return Figure(FAILURE_MODES[failure].hours, "hour")


def _raised(asset: str, period: str) -> list[WorkOrder]:
    start, end = PERIODS[period]
    return [o for o in _ORDERS.values() if o.asset == asset and start <= o.opened < end]


def _numbers(asset: str, status: str) -> list[str]:
    return [f"WO-{o.number}" for o in _ORDERS.values() if (o.asset, o.status) == (asset, status)]


_COOLEST_ASSET = _extreme(min, "all", "temperature", "this month")
_HOTTER_BOILER = _extreme(max, "boilers", "temperature", "yesterday")
_FRUGAL_PUMP = _extreme(min, "pumps", "power", "last week")

_ONE_STEP = (
    _ask("Name the equipment installed in Utilities.", *(a.name for a in assets_in("Utilities"))),
    _ask("Which sensors does the Sifter Fan have?", *ASSETS["Sifter Fan"].levels),
    _ask("What is the West Boiler's pressure at present?", latest("West Boiler", "pressure")),
    _ask("Tell me the latest power reading of the Milk Pump.", latest("Milk Pump", "power")),
    _ask(
        "What was the average temperature of the Screw Compressor last week?",
        fmean(_values("Screw Compressor", "temperature", "last week")),
    ),
    _ask(
        "Report the highest flow that the Cream Separator reached last month.",
        max(_values("Cream Separator", "flow", "last month")),
    ),
    _ask(
        "Which asset had the lowest average temperature this month, and what was it?",
        _COOLEST_ASSET,
        fmean(_values(_COOLEST_ASSET, "temperature", "this month")),
    ),
    _ask(
        "Forecast the temperature of the Exhaust Fan for next week.",
        expected_mean("Exhaust Fan", "temperature", "next week"),
    ),
    _ask(
        "What speed is the Cream Separator expected to run at tomorrow?",
        expected_mean("Cream Separator", "speed", "tomorrow"),
    ),
    _ask(
        "How many anomalies did the Exhaust Fan have last week?",
        _anomaly_count("Exhaust Fan", "last week"),
    ),
    _ask(
        "Describe the trend in the Whey Pump's flow last month.",
        trend("Whey Pump", "flow", "last month")[0],
    ),
    _ask(
        "How strongly were the Sifter Fan's power and speed correlated last month?",
        correlation(*(_values("Sifter Fan", s, "last month") for s in ("power", "speed"))),
    ),
    _ask(
        "What are the failure modes of the Whey Pump?",
        *(mode.name for mode in failure_modes_of("Whey Pump")),
    ),
    _ask("Which sensors would reveal roller seizure?", *FAILURE_MODES["roller seizure"].sensors),
    _ask(
        "Which faults can cause abnormal moisture in the Spray Dryer?",
        *_causes("Spray Dryer", "moisture"),
    ),
    _ask("How many hours does it take to repair tube scaling?", _repair_time("tube scaling")),
    _ask("Which work orders are still open on the East Boiler?", *_numbers("East Boiler", "open")),
    _ask("How much did work order 712 cost?", _ORDERS[712].cost),
    _ask(
        "What was the maintenance cost of the Spray Dryer last month?",
        sum(order.cost for order in _raised("Spray Dryer", "last month")),
    ),
    _ask(
        "Open a high priority work order on the Screw Compressor for an oil smell.",
        f"WO-{max(_ORDERS) + 1}",  # on a plant where none has been opened yet
        "Screw Compressor",
        "high priority",
    ),
)

_SEVERAL_STEPS = (
    _ask(
        "Give me the current temperature of the Bag Conveyor and of the Sifter Fan.",
        latest("Bag Conveyor", "temperature"),
        latest("Sifter Fan", "temperature"),
    ),
    _ask(
        "What is the Milk Pump's flow now, and what is its forecast for tomorrow?",
        latest("Milk Pump", "flow"),
        expected_mean("Milk Pump", "flow", "tomorrow"),
    ),
    _ask(
        "Report the lowest and the highest pressure of the Spray Dryer last week.",
        min(_values("Spray Dryer", "pressure", "last week")),
        max(_values("Spray Dryer", "pressure", "last week")),
    ),
    _ask(
        "Count the Screw Compressor's anomalies this week and list its open work orders.",
        _anomaly_count("Screw Compressor", "this week"),
        *_numbers("Screw Compressor", "open"),
    ),
    _ask(
        "List the failure modes of the East Boiler and give its average flow this week.",
        *(mode.name for mode in failure_modes_of("East Boiler")),
        fmean(_values("East Boiler", "flow", "this week")),
    ),
    _ask(
        "Find the hotter boiler yesterday and give its latest pressure.",
        _HOTTER_BOILER,
        latest(_HOTTER_BOILER, "pressure"),
    ),
    _ask(
        "Which pump drew less power last week, and which of its work orders are open?",
        _FRUGAL_PUMP,
        *_numbers(_FRUGAL_PUMP, "open"),
    ),
    _ask(
        "What problem was work order 707 raised for, and how many hours does that repair take?",
        _ORDERS[707].problem,
        _repair_time(_ORDERS[707].problem),
    ),
    _ask(
        "Which failure mode does abnormal pressure on the West Boiler point to, "
        "and how long does fixing it take?",
        *_causes("West Boiler", "pressure"),
        _repair_time(_causes("West Boiler", "pressure")[0]),
    ),
    _ask(
        "For the Bag Conveyor, give this month's anomaly count, this month's maintenance cost "
        "and the power forecast for next week.",
        _anomaly_count("Bag Conveyor", "this month"),
        sum(order.cost for order in _raised("Bag Conveyor", "this month")),
        expected_mean("Bag Conveyor", "power", "next week"),
    ),
)

QUESTIONS = _ONE_STEP + _SEVERAL_STEPS
