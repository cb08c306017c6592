"""Real data by name, and simulated data with a known truth."""

from structural.datasets.buses import rust_buses, simulate_buses
from structural.datasets.heterogeneous import simulate_effects
from structural.datasets.real import available, load
from structural.datasets.simulated import coffee, simulate_choices

__all__ = [
    "available",
    "coffee",
    "load",
    "rust_buses",
    "simulate_buses",
    "simulate_choices",
    "simulate_effects",
]
