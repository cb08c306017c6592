"""Estimators whose credibility comes from a research design."""

from structural.causal.adjustment.doubly_robust import aipw, partially_linear
from structural.causal.adjustment.effect import AverageEffect
from structural.causal.adjustment.outcome_model import outcome_model
from structural.causal.adjustment.propensity import ipw, matching
from structural.causal.adjustment.regression import double_selection, residual_balancing
from structural.causal.adjustment.sensitivity import Sensitivity
from structural.causal.compliers import late
from structural.causal.curves.curve import Curve
from structural.causal.curves.deep import DeepIV
from structural.causal.curves.deep_fit import DeepIVFit
from structural.causal.curves.sieve import SieveFit, SieveIV
from structural.causal.iv_estimate import IVEstimate
from structural.causal.linear.iv import iv

__all__ = [
    "AverageEffect",
    "Curve",
    "DeepIV",
    "DeepIVFit",
    "IVEstimate",
    "Sensitivity",
    "SieveFit",
    "SieveIV",
    "aipw",
    "double_selection",
    "ipw",
    "iv",
    "late",
    "matching",
    "outcome_model",
    "partially_linear",
    "residual_balancing",
]
