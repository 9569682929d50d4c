"""The actions that scenarios.txt names: the tool that each calls, and how its step is worded."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Action:
    """`result` and `tasks` are templates over the tool's arguments. A task may use `{result}`."""

    tool: str
    result: str
    tasks: tuple[str, ...] = ("Get {result}", "Find {result}", "Look up {result}")
    fixed: dict[str, str] = field(default_factory=dict)


_LISTING = ("List {result}", "Get {result}", "Identify {result}")

ACTIONS = {
    "assets": Action("list_assets", "the names of {group}", _LISTING),
    "sensors": Action("list_sensors", "the sensors of {asset}", _LISTING),
    "area": Action("list_sensors", "the area that {asset} is in"),
    "latest": Action(
        "latest_reading",
        "the latest {sensor} of {asset}",
        ("Get {result}", "Read the current {sensor} of {asset}", "Fetch {result}"),
    ),
    **{
        statistic: Action(
            "reading_statistic",
            "the {statistic} {sensor} of {asset} {period}",
            ("Get {result}", "Find {result}", "Retrieve {result}"),
            {"statistic": statistic},
        )
        for statistic in ("average", "highest", "lowest")
    },
    **{
        name: Action(
            "compare_assets",
            "the asset with the {extreme} average {sensor} {period} among {group}",
            ("Find {result}", "Compare {group} to find the {extreme} average {sensor} {period}"),
            {"extreme": extreme},
        )
        for name, extreme in (("most", "highest"), ("least", "lowest"))
    },
    "forecast": Action(
        "forecast",
        "the {sensor} forecast of {asset} for {horizon}",
        (
            "Forecast the {sensor} of {asset} for {horizon}",
            "Predict the {sensor} of {asset} for {horizon}",
        ),
    ),
    "anomalies": Action(
        "detect_anomalies",
        "the anomalies of {asset} {period}",
        (
            "Detect anomalies on {asset} {period}",
            "Check {asset} for anomalies {period}",
            "Find {result}",
        ),
    ),
    "trend": Action(
        "measure_trend",
        "the trend in the {sensor} of {asset} {period}",
        ("Measure {result}", "Analyse {result}"),
    ),
    "correlate": Action(
        "correlate",
        "the correlation of {sensor} and {other_sensor} on {asset} {period}",
        ("Compute {result}", "Measure {result}"),
    ),
    "summary": Action(
        "condition_summary",
        "the overall condition of {asset} {period}",
        ("Summarise {result}", "Assess {result}"),
    ),
    "modes": Action("list_failure_modes", "the failure modes of {asset}", _LISTING),
    "signs": Action("sensors_for_failure", "the sensors that reveal {failure}", _LISTING),
    "causes": Action(
        "failures_for_sensor", "the failure modes behind abnormal {sensor} on {asset}", _LISTING
    ),
    "remedy": Action("find_remedy", "the remedy and repair time for {failure}"),
    "orders": Action("list_work_orders", "the {status} work orders of {asset}", _LISTING),
    "order": Action("get_work_order", "the details of {number}"),
    "totals": Action(
        "maintenance_totals",
        "the maintenance cost and downtime of {asset} {period}",
        ("Total {result}", "Get {result}"),
    ),
    "open": Action(
        "open_work_order",
        "the number of the new work order",
        (
            "Open a {priority} priority work order on {asset}: {problem}",
            "Create a work order on {asset} with {priority} priority: {problem}",
        ),
    ),
}

# Ways to word a step that does an earlier one again.
AGAIN = {
    "recheck": ("Double-check {result}", "Verify {result}", "Confirm {result} with a second query"),
    "restate": ("Report {result} to the user", "Write up {result}", "Present {result} clearly"),
}


def phrase(argument: str, value: str, found_in: int | None) -> str:
    """Word an argument for a task. One that an earlier step finds is named by that step."""
    if found_in:
        noun = {"sensor": "signal", "failure": "failure mode", "number": "work order"}
        article = "" if argument == "sensor" else "the "
        return f"{article}{noun.get(argument, argument)} named in #S{found_in}"
    match argument, value:
        case "asset", "all":
            return "the whole plant"
        case "group", "all":
            return "all assets"
        case "group", _ if not value.islower():
            return f"the assets in {value}"
        case (("asset" | "group"), _) | ("horizon", "next hour"):
            return f"the {value}"
        case "status", "any":
            return "open and closed"
        case "number", _:
            return f"work order {value}"
    return value
