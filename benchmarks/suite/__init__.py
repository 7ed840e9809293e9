"""Tasks that have no built-in recipe, scored so that random play gets 0 and the best known 1."""

import functools

from suite import exploration, goals, horizons, logistics, markets, mazes, packaged, workshop
from suite.scoring import Played, Solved

TUNED = {
    "inventory": Solved(logistics.Inventory),
    "three products": logistics.products(3, 5),
    "admission": Solved(logistics.Admission),
    "deliveries": Solved(logistics.Deliveries),
    "pricing": Solved(markets.Pricing),
    "growth": Solved(markets.Growth),
    "rooms": Solved(mazes.Rooms, steps=200_000),
    "key and door": Solved(mazes.KeyAndDoor, steps=200_000),
    "catch": Solved(mazes.Catch),
    "odd CartPole": packaged.ODD_CARTPOLE,
    "higher or lower": packaged.HIGHER_LOWER,
    "MiniGrid LavaGap": packaged.LAVA_GAP,
}
HELD_OUT = {
    "maintenance": Solved(logistics.Maintenance),
    "queues": Solved(logistics.Queues),
    "roads": Solved(logistics.Roads),
    "dosing": Solved(logistics.Dosing, steps=300_000),
    "battery": Solved(markets.Battery),
    "knapsack": Solved(markets.Knapsack),
    "offers": Solved(markets.Offers),
    "ledges": Solved(mazes.Ledges, steps=200_000),
    "traffic": Solved(mazes.Traffic),
    "trading": packaged.TRADING,
    "MiniGrid DoorKey": packaged.DOOR_KEY,
}
BRANCHED = {"six products": logistics.products(6, 8, steps=200_000)}
MIXED = {"workshop": workshop.WORKSHOP}

# These need another horizon, directed exploration or hindsight.
HARD_TUNED = {
    "pension": Solved(horizons.Pension, steps=200_000),
    "docking": Played(horizons.Docking, horizons.to_the_buoy),
    "safe": Solved(exploration.Safe, explore=True),
    "labyrinth": Solved(exploration.Labyrinth, steps=200_000, explore=True),
    "rapids": Solved(exploration.Rapids, steps=200_000, explore=True),
    "rover": Played(exploration.Rover, exploration.by_waypoints, explore=True),
    "15 bits": Played(goals.Bits, goals.first_wrong_bit),
}
HARD_HELD_OUT = {
    "orchard": Solved(horizons.Orchard, steps=200_000),
    "kiln": Solved(exploration.Kiln, steps=200_000, explore=True),
    "errands": Solved(exploration.Errands, steps=300_000, explore=True),
    "ferry": Played(exploration.Ferry, exploration.to_the_island, explore=True),
    "crane": Played(goals.Crane, goals.along_an_axis),
}
DEEP_SEAS = {
    f"{'stochastic ' * stochastic}deep sea {size}": Solved(
        functools.partial(exploration.DeepSea, size, stochastic), 10_000 * size, explore=True
    )
    for size, stochastic in ((20, False), (40, False), (20, True))
}
