"""Tasks that have no built-in recipe, scored so that random play gets 0 and the best known 1."""

from suite import logistics, markets, mazes, packaged, workshop
from suite.scoring import Solved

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
