from datetime import datetime
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spin_dspy.data.plant import seasonal
from spin_dspy.data.plant.agents import ANALYTICS, ORDERS, SENSORS
from spin_dspy.data.plant.assets import ASSETS, PlantError
from spin_dspy.data.plant.readings import DRIFTS, PERIODS, SPIKES, during, history
from spin_dspy.data.plant.toolbox import plant_tools

SIGNALS = [(asset.name, sensor) for asset in ASSETS.values() for sensor in asset.levels]
TOOLS = [tool for listed in plant_tools().values() for tool in listed.values()]


def test_the_detector_finds_the_seeded_spikes_and_nothing_else():
    for signal in SIGNALS:
        found = [t for p in ("last month", "this month") for t in seasonal.anomalies(*signal, p)]
        assert found == [datetime(2025, *spike) for spike in SPIKES.get(signal, [])]


def test_trends_are_the_seeded_drifts():
    for signal in SIGNALS:
        drift = DRIFTS.get(signal, 0)
        expected = "steady" if not drift else "rising" if drift > 0 else "falling"
        assert seasonal.trend(*signal, "this month")[0] == expected


@pytest.mark.parametrize("signal", DRIFTS)
def test_a_model_of_april_predicts_may_better_than_aprils_mean(signal, monkeypatch):
    april = {t: value for t, value in history(*signal).items() if t < PERIODS["last month"][1]}
    monkeypatch.setattr(seasonal, "history", lambda *_: april)
    model, mean = seasonal.fit.__wrapped__(*signal), fmean(april.values())
    may = during(*signal, "this month")
    error = fmean(abs(value - model.at(time)) for time, value in may.items())
    assert error < fmean(abs(value - mean) for value in may.values()) / 3


def test_arguments_forgive_case_spacing_and_an_article():
    call = plant_tools()[ANALYTICS]["forecast"].call
    loose = call({"asset": " the MILK  pump", "sensor": "Flow", "horizon": "next_week"})
    assert loose == call({"asset": "Milk Pump", "sensor": "flow", "horizon": "next week"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"asset": "Milk Pump", "sensor": "moisture"}, "has no moisture sensor"),
        ({"asset": "Sifter Fan", "sensor": "vibration"}, "offline"),
        ({"asset": "Kettle", "sensor": "flow"}, "'Kettle' is not one of: Milk Pump"),
        ({"asset": "Milk Pump"}, "sensor: Missing"),
        ({"asset": "Milk Pump", "sensor": "flow", "unit": "x"}, "unit: Unexpected"),
    ],
)
def test_an_error_names_its_cause(arguments, cause):
    with pytest.raises(PlantError, match=cause):
        plant_tools()[SENSORS]["latest_reading"].call(arguments)


def test_an_opened_work_order_is_seen_by_that_plant_alone():
    orders = plant_tools()[ORDERS]
    opened = orders["open_work_order"].call(
        {"asset": "milk pump", "problem": "drip", "priority": "HIGH"}
    )
    assert "WO-741" in opened
    assert "drip on the Milk Pump" in orders["get_work_order"].call({"number": "wo-741"})
    assert "WO-741" in orders["list_work_orders"].call({"asset": "all", "status": "open"})
    with pytest.raises(PlantError, match="no work order"):
        plant_tools()[ORDERS]["get_work_order"].call({"number": 741})


@given(st.sampled_from(TOOLS), st.data())
def test_any_call_gives_a_short_sentence_or_a_plant_error(tool, data):
    junk = st.none() | st.integers() | st.text() | st.lists(st.integers())
    arguments = {
        name: data.draw(st.sampled_from(schema["enum"]) if "enum" in schema else junk)
        for name, schema in tool.schema["properties"].items()
    }
    try:
        text = tool.call(arguments)
    except PlantError as error:
        text = str(error)
    assert text.endswith(".")
    assert len(text) < 400
