"""Doubly robust scores, their averages and the overlap that they need. NumPy arrays in, NumPy arrays out."""

from structural.scores.averages import Average, average, covariance_of, project
from structural.scores.formulas import (
    ESTIMANDS,
    Score,
    arm_scores,
    binary_score,
    debiased,
    instrument_weights,
    late_score,
    partially_linear_score,
    shift_weights,
)
from structural.scores.overlap import (
    check_compliance,
    check_known,
    check_overlap,
    check_strength,
    check_variation,
    require_variation,
    variance_floor,
)

__all__ = [
    "ESTIMANDS",
    "Average",
    "Score",
    "arm_scores",
    "average",
    "binary_score",
    "check_compliance",
    "check_known",
    "check_overlap",
    "check_strength",
    "check_variation",
    "covariance_of",
    "debiased",
    "instrument_weights",
    "late_score",
    "partially_linear_score",
    "project",
    "require_variation",
    "shift_weights",
    "variance_floor",
]
