"""The covariance of a maximum-likelihood estimate: sandwich, clustered, Hessian or outer product."""

import numpy as np
from scipy.special import ndtri, stdtrit

from structural.errors import DataError
from structural.inference.mle import Optimum
from structural.numerics.linear import dependent_columns, inverse_root
from structural.results.result import Finding

_FEW_CLUSTERS = 30
_TOO_FEW_CLUSTERS = 10


def covariance_of(
    optimum: Optimum, kind: str | None, held: np.ndarray | None = None
) -> tuple[np.ndarray, list[Finding]]:
    """The covariance of the estimates, zero for `held` parameters. Only the default allows for few clusters."""
    size, sample = optimum.maximum.point.size, optimum.sample
    free = np.arange(size) if held is None else np.flatnonzero(~held)
    outer, middle = (product[np.ix_(free, free)] for product in optimum.products)
    factor = inverse_root(optimum.maximum.information[np.ix_(free, free)])
    bread = factor @ factor.T
    groups = sample.independent_groups(optimum.units)
    unit = "independent observations" if sample.clustered_by is None else f"clusters of {sample.clustered_by!r}"

    findings = []
    if kind == "sandwich" and groups <= free.size:
        raise DataError(
            f"Sandwich errors for {free.size} parameters need more than {groups} {unit}. Use covariance='hessian'."
        )
    too_few = groups <= max(free.size, _TOO_FEW_CLUSTERS - 1)
    if kind is None and sample.clustered_by is not None and groups > 1 and (too_few or groups < _FEW_CLUSTERS):
        block = _with_few_clusters(factor, middle, groups, at_least_hessian=too_few)
        message = (
            f"With only {groups} {unit}, sandwich errors are raised to give the 95% intervals of Student's t"
            f"{', and to at least the Hessian errors' * too_few}. They are still rough."
        )
        findings.append(Finding(message, problem=True))
    elif kind is None and too_few:
        kind = "hessian"
        message = (
            f"With {groups} {unit}, sandwich errors would be far too small. These are Hessian errors, which "
            "assume that the model is right and its observations independent."
        )
        findings.append(Finding(message, problem=sample.clustered_by is not None))
        # Sampling weights say nothing about the size of the sample, so their scale must not shrink the errors.
        block = bread
    elif kind == "hessian":
        block = bread / sample.weight_scale
        findings.append(Finding("Standard errors come from the Hessian."))
    elif kind == "opg":
        if dependent_columns(outer).size:
            raise DataError("The outer product of the scores is singular. Use covariance='hessian'.")
        block = np.linalg.inv(outer) / sample.weight_scale
        findings.append(Finding("Standard errors come from the outer product of the scores."))
    else:
        block = bread @ middle @ bread
        findings.append(Finding(f"Standard errors are sandwich errors over {groups:,} {unit}."))
        if groups < _FEW_CLUSTERS:
            message = f"With only {groups} {unit}, sandwich errors tend to be too small. Compare covariance='hessian'."
            findings.append(Finding(message, problem=True))
    covariance = np.zeros((size, size))
    covariance[np.ix_(free, free)] = (block + block.T) / 2
    return covariance, findings


def _with_few_clusters(factor: np.ndarray, middle: np.ndarray, groups: int, *, at_least_hessian: bool) -> np.ndarray:
    """Very few clusters show no variation at all in some directions, and there the Hessian's has to serve."""
    widening = groups / (groups - 1) * (stdtrit(groups - 1, 0.975) / ndtri(0.975)) ** 2
    ratios, directions = np.linalg.eigh(widening * factor.T @ middle @ factor)
    return (factor @ directions * np.maximum(ratios, float(at_least_hessian))) @ (factor @ directions).T


def inverse_information(information: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The inverse over the parameters that are not `held`, and zero elsewhere."""
    factor = np.zeros((held.size, (~held).sum()))
    factor[~held] = inverse_root(information[np.ix_(~held, ~held)])
    return factor @ factor.T


def first_stage_covariance(information: np.ndarray, held: np.ndarray, held_covariance: np.ndarray) -> np.ndarray:
    """What earlier, independent estimation of the `held` parameters adds (Murphy and Topel 1985)."""
    response = (np.eye(held.size) - inverse_information(information, held) @ information)[:, held]
    return response @ held_covariance @ response.T
