"""One declaration for each family of models."""

from structural.studies.families import (
    auctions,
    bandits,
    baskets,
    causal,
    choice,
    designs,
    dynamic,
    forests,
    markets,
    shopping,
)

FAMILIES = [
    choice.FAMILY,
    shopping.FAMILY,
    baskets.FAMILY,
    baskets.PLACES,
    markets.FAMILY,
    dynamic.FAMILY,
    auctions.FAMILY,
    auctions.POSITION_FAMILY,
    forests.FAMILY,
    causal.ADJUSTMENT,
    causal.INSTRUMENTS,
    causal.CURVES,
    designs.FAMILY,
    bandits.SIMULATIONS,
    bandits.LOGS,
]
