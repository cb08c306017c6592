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
from structural.causal.discontinuity.estimate import RDEstimate
from structural.causal.discontinuity.rd import rd
from structural.causal.discovery.graph import CausalGraph
from structural.causal.discovery.pc import discover
from structural.causal.iv_estimate import IVEstimate
from structural.causal.linear.iv import iv
from structural.causal.panels.did import did
from structural.causal.panels.estimates import DiDEstimate, EffectPath
from structural.causal.synthetic.estimate import SyntheticEstimate
from structural.causal.synthetic.low_rank import matrix_completion
from structural.causal.synthetic.weighting import synthetic_control, synthetic_did

__all__ = [
    "AverageEffect",
    "CausalGraph",
    "Curve",
    "DeepIV",
    "DeepIVFit",
    "DiDEstimate",
    "EffectPath",
    "IVEstimate",
    "RDEstimate",
    "Sensitivity",
    "SieveFit",
    "SieveIV",
    "SyntheticEstimate",
    "aipw",
    "did",
    "discover",
    "double_selection",
    "ipw",
    "iv",
    "late",
    "matching",
    "matrix_completion",
    "outcome_model",
    "partially_linear",
    "rd",
    "residual_balancing",
    "synthetic_control",
    "synthetic_did",
]
