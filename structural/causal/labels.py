"""Categorical covariates as fixed effects.

Store or product effects are seldom sparse or smooth, so a lasso or a forest leaves part of each in the residual, and
with it confounding. These steps take them out unshrunk.
"""

import dataclasses

import numpy as np

from structural.causal.linear import effects
from structural.errors import DataError
from structural.numerics.absorb import Absorber, dummies
from structural.results.result import Finding
from structural.tables.sample import Sample

_TOLERATED_SHARE = 0.1


def label_codes(sample: Sample) -> dict[str, np.ndarray]:
    columns = zip(sample.covariates.names, sample.features.T, strict=True)
    return {name: column.astype(np.int32) for name, column in columns if name in sample.covariates.levels}


def for_learning(sample: Sample) -> Sample:
    """Without its clusters if they hold a covariate's labels whole: no other cluster could teach those labels."""
    for codes in label_codes(sample).values() if sample.clusters is not None else ():
        spanned = np.bincount(np.unique(np.c_[codes, sample.clusters], axis=0)[:, 0])
        if np.mean(spanned[codes] == 1) > _TOLERATED_SHARE:
            return dataclasses.replace(sample, clusters=None)
    return sample


def without_labels(sample: Sample, values: np.ndarray) -> np.ndarray:
    """The residuals of `values` on every label's indicator; `values` themselves if there are no labels."""
    return Absorber(list(label_codes(sample).values()), np.maximum(sample.weights, 1e-12))(values)


def lost_degrees(sample: Sample) -> float:
    """What residuals from `without_labels` must be multiplied by to have the size of the errors."""
    codes = [
        c for c in label_codes(sample).values() if sample.clusters is None or not effects.nested_in(c, sample.clusters)
    ]
    if (left := len(sample) - effects.rank(codes)) < 2:
        raise DataError("The categorical covariates have a label for every row. Leave out identifiers of rows.")
    return float(np.sqrt(len(sample) / left))


def with_label_means(
    sample: Sample, predicted: np.ndarray, target: np.ndarray, weights: np.ndarray, folds: np.ndarray | None
) -> np.ndarray:
    """Add each label's mean residual, over the rows that have weight and lie outside a row's own fold."""
    for codes in label_codes(sample).values():
        sums = []
        for values in (weights * (target - predicted), weights):
            total = np.bincount(codes, values)[codes]
            cells = None if folds is None else effects.crossed([codes, folds])
            sums.append(total if cells is None else total - np.bincount(cells, values)[cells])
        predicted = predicted + sums[0] / np.where(sums[1] > 1e-9, sums[1], np.inf)
    return predicted


def thin_labels(sample: Sample, received: np.ndarray, target: np.ndarray) -> list[Finding]:
    """A problem for each covariate whose labels often lack an arm."""
    findings = []
    for name, codes in label_codes(sample).items():
        share = np.average((dummies([codes]).T @ received == 0).any(axis=1)[codes], weights=target)
        if share > _TOLERATED_SHARE:
            words = (
                f"{share:.0%} of the rows have a label of {name!r} that some arm never has, so it may still confound."
            )
            findings.append(Finding(f"{words} Group its labels, or use partially_linear, which absorbs them.", True))
    return findings
