"""Demand from market shares: the logit, the nested logit and random coefficients (BLP), with instruments."""

from structural.markets.data import MarketData
from structural.markets.estimation import GMMSettings
from structural.markets.fits import BLPFit
from structural.markets.instruments import blp_instruments, differentiation_instruments, optimal_instruments
from structural.markets.integration import Quadrature, QuasiRandom
from structural.markets.micro import MicroMoment
from structural.markets.models import BLP

__all__ = [
    "BLP",
    "BLPFit",
    "GMMSettings",
    "MarketData",
    "MicroMoment",
    "Quadrature",
    "QuasiRandom",
    "blp_instruments",
    "differentiation_instruments",
    "optimal_instruments",
]
