"""The covariance of a maximum-likelihood estimate: sandwich, clustered, Hessian or outer product."""

from dataclasses import dataclass

import numpy as np

from structural.errors import DataError
from structural.inference.mle import Optimum
from structural.numerics.linear import dependent_columns, inverse_root
from structural.results.result import Finding

_FEW_CLUSTERS = 30
_TOO_FEW_CLUSTERS = 10


@dataclass(frozen=True)
class Sample:
    """How the likelihood's units were sampled.

    Attributes:
        weights: Of each unit, as the likelihood used them.
        weight_scale: What the user's weights were divided by.
        counts: Whether a weight counts repeats of its unit, rather than being a sampling weight.
        clusters: The cluster of each unit, from 0; None if every unit is its own.
        clustered_by: The name of what the errors are clustered by.
    """

    weights: np.ndarray | None = None
    weight_scale: float = 1.0
    counts: bool = False
    clusters: np.ndarray | None = None
    clustered_by: str | None = None


def covariance_of(
    optimum: Optimum, kind: str | None, sample: Sample, held: np.ndarray | None = None
) -> tuple[np.ndarray, list[Finding]]:
    """The covariance of the estimates, zero for `held` parameters, with no small-sample factor."""
    size = optimum.maximum.point.size
    free = np.arange(size) if held is None else np.flatnonzero(~held)
    scores = optimum.scores if free.size == size else optimum.scores[free]
    factor = inverse_root(optimum.maximum.information[np.ix_(free, free)])
    bread = factor @ factor.T
    repeats = sample.weight_scale * (1.0 if sample.weights is None else np.maximum(sample.weights, 1e-300))
    groups = scores.shape[1] if sample.clusters is None else int(sample.clusters.max()) + 1
    if sample.counts and sample.clusters is None:
        groups = max(groups, int(np.sum(repeats)))
    unit = "independent observations" if sample.clustered_by is None else f"clusters of {sample.clustered_by!r}"

    findings = []
    if kind == "sandwich" and groups <= free.size:
        raise DataError(
            f"Sandwich errors for {free.size} parameters need more than {groups} {unit}. Use covariance='hessian'."
        )
    if kind is None and groups <= max(free.size, _TOO_FEW_CLUSTERS - 1):
        kind = "hessian"
        message = (
            f"With {groups} {unit}, sandwich errors would be far too small. These are Hessian errors, which "
            "assume that the model is right and its observations independent."
        )
        findings.append(Finding(message, problem=sample.clustered_by is not None))
        # Sampling weights say nothing about the size of the sample, so their scale must not shrink the errors.
        block = bread / sample.weight_scale if sample.counts else bread
    elif kind == "hessian":
        block = bread / sample.weight_scale
        findings.append(Finding("Standard errors come from the Hessian."))
    elif kind == "opg":
        outer = (scores / repeats) @ scores.T * sample.weight_scale**2
        if dependent_columns(outer).size:
            raise DataError("The outer product of the scores is singular. Use covariance='hessian'.")
        block = np.linalg.inv(outer)
        findings.append(Finding("Standard errors come from the outer product of the scores."))
    else:
        if sample.clusters is not None:
            scores = np.stack([np.bincount(sample.clusters, row) for row in scores])
        elif sample.counts:
            scores = scores / np.sqrt(repeats)
        block = bread @ (scores @ scores.T) @ bread
        findings.append(Finding(f"Standard errors are sandwich errors over {groups:,} {unit}."))
        if groups < _FEW_CLUSTERS:
            message = f"With only {groups} {unit}, sandwich errors tend to be too small. Compare covariance='hessian'."
            findings.append(Finding(message, problem=True))
    covariance = np.zeros((size, size))
    covariance[np.ix_(free, free)] = (block + block.T) / 2
    return covariance, findings


def first_stage_covariance(information: np.ndarray, held: np.ndarray, held_covariance: np.ndarray) -> np.ndarray:
    """What earlier, independent estimation of the `held` parameters adds (Murphy and Topel 1985)."""
    factor = inverse_root(information[np.ix_(~held, ~held)])
    response = np.zeros((held.size, held.sum()))
    response[held] = np.eye(held.sum())
    response[~held] = -factor @ (factor.T @ information[np.ix_(~held, held)])
    return response @ held_covariance @ response.T
