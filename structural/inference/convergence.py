"""Whether Markov chains have mixed, in numbers and in words."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri
from scipy.stats import rankdata

from structural.errors import listing
from structural.results.result import Finding

MAX_R_HAT = 1.01
MIN_ESS = 400


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021) of `draws[chain, draw, :]`.

    Both are NaN for a quantity that never changes, such as the diagonal of a correlation matrix.
    """
    half = draws.shape[1] // 2
    r_hat, ess = np.full((2, draws.shape[2]), np.nan)
    moving = np.flatnonzero(np.ptp(draws, axis=(0, 1)) > 1e-12 * np.abs(draws[0, 0]))
    for part in np.array_split(moving, 1 + moving.size // 256) if moving.size else ():
        split = np.concatenate([draws[:, :half, part], draws[:, -half:, part]])
        bulk, folded = _normal_scores(split), _normal_scores(np.abs(split - np.median(split, axis=(0, 1))))
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat[part] = np.fmax(gelman_rubin(bulk), gelman_rubin(folded))
            size = split.shape[0] * half
            # Antithetic chains can make the estimate negative or absurdly large; Stan applies the same cap.
            ess[part] = size / np.fmax(size / effective_sample_size(bulk), 1 / np.log10(size))
    return r_hat, ess


def chain_findings(
    names: Sequence[str], r_hat: np.ndarray, ess: np.ndarray, statistics: Mapping[str, np.ndarray]
) -> list[Finding]:
    labels = np.asarray(names)
    findings = []
    if np.isnan(r_hat).all():
        return [Finding("The chains have not converged: they never moved. Check the model and its scale.", True)]
    if (unmixed := r_hat > MAX_R_HAT).any():
        worst = labels[unmixed][np.argsort(-r_hat[unmixed])]
        message = (
            f"The chains have not converged: they disagree about {listing(worst)} (R-hat up to "
            f"{np.nanmax(r_hat):.3f}; the limit is {MAX_R_HAT}). Raise warmup= and draws=, or simplify the model."
        )
        findings.append(Finding(message, problem=True))
    elif (thin := ess < MIN_ESS).any():
        message = (
            f"The intervals of {listing(labels[thin])} rest on as few as {np.nanmin(ess):.0f} effective draws; "
            f"{MIN_ESS} are needed to call the chains converged. Raise draws=."
        )
        findings.append(Finding(message, problem=True))
    else:
        message = (
            f"The chains converged: R-hat is at most {np.nanmax(r_hat):.3f}, and every parameter has at least "
            f"{np.nanmin(ess):,.0f} effective draws."
        )
        findings.append(Finding(message))
    diverging = statistics["diverging"]
    if diverging.any():
        message = (
            f"{diverging.sum():,} of {diverging.size:,} transitions diverged, so the sampler may have missed part "
            "of the posterior. Raise target_accept= towards 0.99, or tighten the priors."
        )
        findings.append(Finding(message, problem=True))
    else:
        findings.append(Finding("No transition diverged."))
    return findings


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    ranks = rankdata(draws.reshape(-1, draws.shape[2]), axis=0)
    return ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(draws.shape)
