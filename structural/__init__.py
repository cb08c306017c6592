"""Structural econometrics on JAX and NumPyro: model, fit, counterfactual, each with its uncertainty."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from structural.errors import ConvergenceError, DataError, StructuralWarning

if TYPE_CHECKING:
    from structural import (
        auctions,
        bandits,
        causal,
        choice,
        counterfactual,
        datasets,
        demand,
        distributed,
        dynamic,
        forests,
        markets,
        policy,
        scores,
        shopping,
    )
    from structural.inference import fit, prior_predictive
    from structural.storage import load, save
    from structural.tables import read_table

__version__ = "0.1.0"
__all__ = [
    "ConvergenceError",
    "DataError",
    "StructuralWarning",
    "auctions",
    "bandits",
    "causal",
    "choice",
    "counterfactual",
    "datasets",
    "demand",
    "distributed",
    "dynamic",
    "fit",
    "forests",
    "load",
    "markets",
    "policy",
    "prior_predictive",
    "read_table",
    "save",
    "scores",
    "shopping",
]

_HOMES = {
    "fit": "inference",
    "prior_predictive": "inference",
    "load": "storage",
    "save": "storage",
    "read_table": "tables",
}


def __getattr__(name: str) -> Any:
    # JAX takes seconds to import, which `structural --help` should not pay.
    if name in _HOMES:
        return getattr(import_module(f"structural.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"structural.{name}")
    raise AttributeError(f"module 'structural' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
