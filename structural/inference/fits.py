"""What every fitted model offers."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.errors import require_count
from structural.inference.chains import Posterior
from structural.inference.convergence import chain_findings
from structural.inference.estimates import Estimates
from structural.inference.settings import Settings
from structural.results import plots
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import to_arviz
from structural.results.result import Finding, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Result):
    """A fitted model.

    Attributes:
        log_likelihood: The maximised value after `method="mle"`; None after the other methods.
    """

    settings: Settings
    estimates: Estimates
    log_likelihood: float | None
    statistics: dict[str, np.ndarray]
    findings: tuple[Finding, ...]

    @property
    def method(self) -> str:
        """`"mcmc"`, `"svi"` or `"mle"`."""
        return self.settings.method

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per parameter: `estimate`, `std_error`, `lower`, `upper`, and after MCMC `r_hat` and `ess`.

        After MCMC and SVI these are the posterior mean, standard deviation and equal-tailed interval.
        """
        summary = self.estimates.summary(level)
        if self.method == "mcmc":
            summary["r_hat"], summary["ess"] = self.estimates.mixing
        elif self.method != "svi":
            # Draws of a standard deviation estimated at zero all lie above it.
            summary["lower"] = np.minimum(summary["lower"], summary["estimate"])
            summary["upper"] = np.maximum(summary["upper"], summary["estimate"])
        return summary

    def plot(self, level: float = 0.95) -> "Figure":
        """Each parameter with its interval."""
        return plots.interval_figure(self.summary(level), f"Estimates, with {level:.0%} intervals")

    @cached_property
    def idata(self) -> Any:
        """Labelled draws for ArviZ. The `log_likelihood` and `posterior_predictive` groups are computed when read."""
        statistics = xr.Dataset({name: (("chain", "draw"), values) for name, values in self.statistics.items()})
        return to_arviz({"posterior": self.estimates.dataset(), "sample_stats": statistics, **self._data_groups()})

    @abstractmethod
    def posterior_predictive(self, draws: int = 400, seed: int = 0) -> PredictiveCheck:
        """Compare statistics of the data with those of data simulated from the fit."""

    @abstractmethod
    def parameter_draws(self, draws: int, seed: int = 0) -> Any:
        """That many draws, or all there are, along a leading axis. `draws=0` gives the point estimate as one draw."""

    @abstractmethod
    def _data_groups(self) -> dict[str, xr.Dataset]:
        """The ArviZ groups that have an entry per observation."""


def subsample(point: np.ndarray, draws: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` of `draws[chain, draw, :]` without replacement, or `point` alone if `count` is zero."""
    require_count("draws", count, 0)
    require_count("seed", seed, 0)
    if count == 0:
        return point[None]
    flat = draws.reshape(-1, point.size)
    return flat[np.sort(np.random.default_rng(seed).permutation(len(flat))[:count])]


def posterior_findings(posterior: Posterior, estimates: Estimates, settings: Settings) -> list[Finding]:
    mixing = (
        chain_findings(estimates.rows, *estimates.mixing, posterior.statistics) if settings.method == "mcmc" else []
    )
    return [*mixing, *posterior.findings]
