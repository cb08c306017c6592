"""Real data by name, and simulated data with a known truth."""

from structural.datasets.baskets import BasketTruth, simulate_baskets
from structural.datasets.buses import rust_buses, simulate_buses
from structural.datasets.designs import simulate_ad_positions, simulate_airline, simulate_confounding
from structural.datasets.heterogeneous import simulate_effects
from structural.datasets.journey import complete_journey, complete_journey_baskets
from structural.datasets.natural_experiments import (
    simulate_cutoff,
    simulate_factor_panel,
    simulate_graph,
    simulate_rollout,
)
from structural.datasets.places import PlaceTruth, simulate_places
from structural.datasets.policies import county_employment, proposition_99
from structural.datasets.real import available, load
from structural.datasets.sealed_bids import simulate_bids
from structural.datasets.search_logs import simulate_search
from structural.datasets.shares import simulate_markets
from structural.datasets.shoppers import ShoppingTruth, simulate_shopping
from structural.datasets.simulated import coffee, simulate_choices

__all__ = [
    "BasketTruth",
    "PlaceTruth",
    "ShoppingTruth",
    "available",
    "coffee",
    "complete_journey",
    "complete_journey_baskets",
    "county_employment",
    "load",
    "proposition_99",
    "rust_buses",
    "simulate_ad_positions",
    "simulate_airline",
    "simulate_baskets",
    "simulate_bids",
    "simulate_buses",
    "simulate_choices",
    "simulate_confounding",
    "simulate_cutoff",
    "simulate_effects",
    "simulate_factor_panel",
    "simulate_graph",
    "simulate_markets",
    "simulate_places",
    "simulate_rollout",
    "simulate_search",
    "simulate_shopping",
]
