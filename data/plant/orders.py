"""The plant's work orders, generated from a seed, and their tools."""

import random
import threading
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

from spin_dspy.data.plant.assets import ASSETS, PlantError, failure_modes_of
from spin_dspy.data.plant.readings import NOW, PERIODS, START
from spin_dspy.data.plant.wording import (
    AssetName,
    AssetOrAll,
    OrderStatus,
    Period,
    Priority,
    counted,
    listed,
)

FIRST_NUMBER = 701
ORDERS_PER_ASSET = 4
STAYS_OPEN = timedelta(days=14)
MOST_LISTED = 10

OrderNumber = Annotated[int, BeforeValidator(lambda number: str(number).upper().lstrip("WO- "))]
Problem = Annotated[str, Field(min_length=1, max_length=80)]


@dataclass(frozen=True)
class WorkOrder:
    number: int
    asset: str
    problem: str
    priority: str
    opened: datetime
    status: str = "open"
    cost: int = 0  # in euros, booked so far
    downtime: int = 0  # in hours, so far


def seeded_orders() -> list[WorkOrder]:
    chance = random.Random("work orders")

    def draw(options: int) -> int:
        # Of the generator's methods, only `random` is the same in every Python version.
        return int(chance.random() * options)

    raised = sorted(
        (START + timedelta(days=draw((NOW - START).days)), asset)
        for asset in ASSETS
        for _ in range(ORDERS_PER_ASSET)
    )
    orders = []
    for number, (opened, asset) in enumerate(raised, FIRST_NUMBER):
        modes = failure_modes_of(asset)
        mode, priority = modes[draw(len(modes))], ("low", "normal", "high")[draw(3)]
        status = "open" if NOW - opened < STAYS_OPEN else "closed"
        cost, downtime = 85 * mode.hours + 40 + draw(900), mode.hours + draw(3)
        orders.append(WorkOrder(number, asset, mode.name, priority, opened, status, cost, downtime))
    return orders


class OrderBook:
    """The seeded work orders and those opened since. They are held in RAM, never written."""

    def __init__(self) -> None:
        self._orders = seeded_orders()
        self._lock = threading.Lock()

    def list_work_orders(self, asset: AssetOrAll, status: OrderStatus) -> str:
        """List and count the existing work orders of an asset."""
        orders = [order for order in self._of(asset) if status in ("any", order.status)]
        noun = "work order" if status == "any" else f"{status} work order"
        text = f"{_owner(asset)} has {counted(len(orders), noun)}"
        if not orders:
            return f"{text}."
        shown = listed(
            f"WO-{order.number} ({order.asset if asset == 'all' else order.problem})"
            for order in orders[-MOST_LISTED:]
        )
        return f"{text}{', the newest being' if len(orders) > MOST_LISTED else ':'} {shown}."

    def get_work_order(self, number: OrderNumber) -> str:
        """Look up one work order by its number."""
        for order in self._orders:
            if order.number == number:
                return (
                    f"WO-{number}, for {order.problem} on the {order.asset}, was raised on "
                    f"{order.opened:%Y-%m-%d} with {order.priority} priority, is {order.status}, "
                    f"and has cost {order.cost} euros."
                )
        raise PlantError(f"There is no work order WO-{number}.")

    def maintenance_totals(self, asset: AssetOrAll, period: Period) -> str:
        """Total the maintenance cost and downtime of an asset in a period."""
        start, end = PERIODS[period]
        orders = [order for order in self._of(asset) if start <= order.opened < end]
        cost = sum(order.cost for order in orders)
        downtime = counted(sum(order.downtime for order in orders), "hour")
        raised = f"{_owner(asset)} had {counted(len(orders), 'work order')} {period}"
        return f"{raised}, costing {cost} euros, with {downtime} of downtime."

    def open_work_order(self, asset: AssetName, problem: Problem, priority: Priority) -> str:
        """Create a new work order. Use it only when asked to raise one."""
        with self._lock:
            number = self._orders[-1].number + 1
            self._orders.append(WorkOrder(number, asset, problem, priority, PERIODS["today"][0]))
        return f"Opened WO-{number} on the {asset} with {priority} priority, for: {problem}."

    def _of(self, asset: str) -> list[WorkOrder]:
        return [order for order in self._orders if asset in ("all", order.asset)]


def _owner(asset: str) -> str:
    return "The plant" if asset == "all" else f"The {asset}"
