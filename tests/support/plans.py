"""Small plans as text."""

AGENTS = ["Sensor Desk", "Forecast Desk", "Maintenance Desk"]
SENSORS, FORECASTS, MAINTENANCE = AGENTS


def step(number, task, agent=SENSORS, needs="None", output="The result"):
    return (
        f"#Task{number}: {task}\n#Agent{number}: {agent}\n"
        f"#Dependency{number}: {needs}\n#ExpectedOutput{number}: {output}\n\n"
    )


FETCH = step(1, "Fetch the kiln readings")
FORECAST = step(2, "Forecast the kiln readings", FORECASTS, "#S1")
PLAN = FETCH + FORECAST
