"""Generalized random forests: means, probabilities, quantiles, treatment effects and your own moments."""

from structural.forests.averaged import ProbabilityFit, RegressionFit
from structural.forests.calibration import Calibration
from structural.forests.causal import CausalFit
from structural.forests.instrumental import InstrumentalFit
from structural.forests.models import MomentForest, ProbabilityForest, QuantileForest, RegressionForest
from structural.forests.moments import MomentFit
from structural.forests.quantiles import QuantileFit
from structural.forests.ranking import RankEffect
from structural.forests.settings import Forest
from structural.forests.treatments import CausalForest, InstrumentalForest

__all__ = [
    "Calibration",
    "CausalFit",
    "CausalForest",
    "Forest",
    "InstrumentalFit",
    "InstrumentalForest",
    "MomentFit",
    "MomentForest",
    "ProbabilityFit",
    "ProbabilityForest",
    "QuantileFit",
    "QuantileForest",
    "RankEffect",
    "RegressionFit",
    "RegressionForest",
]
