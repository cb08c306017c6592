"""A cross-fitted ridge regression, which takes a linear trend off a helper forest's hands.

A forest flattens a trend that runs through several covariates. If it flattens both the outcome's and the treatment's,
the two errors are correlated, and confounding returns.
"""

import numpy as np

from structural.forests.ranks import Rows
from structural.tables.sample import Sample

_FOLDS, _PENALTIES = 5, np.array([1e-6, 1e-3, 1e-2, 0.1, 1.0, 10.0])
_MOST_LABELS, _MOST_COLUMNS = 30, 1500


def linear_trend(sample: Sample, rows: Rows, target: np.ndarray) -> np.ndarray | None:
    """Each row's prediction from the other folds of clusters. None if that explains under 1% of the variance."""
    if (design := _design(sample, rows)) is None:
        return None
    weights, folds = sample.weights[rows.order], rows.clusters % _FOLDS
    centre = np.average(target[rows.order], weights=weights)
    target, fitted = target[rows.order] - centre, np.zeros((len(rows), len(_PENALTIES)))
    parts = [_products(design[folds == fold], target[folds == fold], weights[folds == fold]) for fold in range(_FOLDS)]
    for fold in range(_FOLDS):
        products = np.sum(parts[:fold] + parts[fold + 1 :], axis=0)
        if products[0, 0] == 0:
            return None
        means = products[0] / products[0, 0]
        covariance = products / products[0, 0] - np.outer(means, means)
        variances, directions = np.linalg.eigh(covariance[1:-1, 1:-1])
        slopes = directions @ ((covariance[-1, 1:-1] @ directions)[:, None] / (variances[:, None] + _PENALTIES))
        fitted[folds == fold] = means[-1] + (design[folds == fold] - means[1:-1]) @ slopes
    losses = weights @ (target[:, None] - fitted) ** 2
    if not losses.min() < 0.99 * (weights @ target**2):
        return None
    return rows.in_table_order(centre + fitted[:, losses.argmin()])


def _products(design: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    columns = np.c_[np.ones(len(target)), design, target]
    return (columns.T * weights) @ columns


def _design(sample: Sample, rows: Rows) -> np.ndarray | None:
    """Standardised numbers, flags for missing ones, and flags for the labels of columns that have few."""
    columns = []
    for name, column in zip(sample.covariates.names, sample.features.T, strict=True):
        values, labels = column[rows.order], sample.covariates.levels.get(name)
        if (missing := np.isnan(values)).all():
            continue
        if labels is None:
            columns += [np.where(missing, values[~missing].mean(), values), *[missing] * bool(missing.any())]
        elif len(labels) <= _MOST_LABELS:
            columns += [values == label for label in range(len(labels))]
        if len(columns) > _MOST_COLUMNS:
            return None
    varying = [(column - column.mean()) / column.std() for column in columns if column.min() != column.max()]
    return np.array(varying).T if varying else None
