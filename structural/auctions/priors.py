"""Replacing the default prior of a NumPyro site."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from structural.errors import DataError, require_one_of


def check_priors(priors: Any, sites: Sequence[str]) -> None:
    if not isinstance(priors, Mapping | None):
        raise DataError(f"priors= takes a dictionary from site to distribution, not {type(priors).__name__}.")
    for name, prior in (priors or {}).items():
        require_one_of("priors", name, sites)
        if not isinstance(prior, dist.Distribution) or prior.shape() or prior.support is not constraints.real:
            raise DataError(f"The prior of {name!r} must be a NumPyro distribution over one unbounded number.")


def rough_moments(prior: dist.Distribution) -> tuple[float, float]:
    """A centre and a spread, also for a distribution such as the Cauchy that has no moments."""
    if hasattr(prior, "loc") and hasattr(prior, "scale"):
        return float(np.asarray(prior.loc)), float(np.asarray(prior.scale))
    return float(np.asarray(prior.mean)), float(np.sqrt(np.asarray(prior.variance)))
