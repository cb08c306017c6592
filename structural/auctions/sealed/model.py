"""The first-price auction with independent private values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np

from structural.auctions.priors import check_priors
from structural.auctions.scenarios import require_number
from structural.auctions.sealed.data import BidData
from structural.auctions.sealed.estimation import Estimation
from structural.auctions.sealed.fits import FirstPriceFit
from structural.auctions.sealed.rules import Rules
from structural.auctions.sealed.sample import prepare
from structural.auctions.sealed.sieve import SITES, first_price_model
from structural.distributed.calls import collective
from structural.distributed.checkpoints import resumable
from structural.errors import DataError, require_one_of
from structural.inference.settings import Settings
from structural.numerics.precision import in_float64
from structural.storable import storable

_BOOTSTRAP_DRAWS = 100


@storable
@dataclass(frozen=True)
class FirstPrice:
    """Risk-neutral bidders with independent private values; the best bid wins and is paid.

    Attributes:
        procurement: The lowest bid wins, and bidders have costs instead of values.
        rivals: `"known"` if bidders know how many others could bid, or `"unknown"` if they know only how often each
            number of bids occurs.
        heterogeneity: Whether covariates scale values (`"multiplicative"`) or shift them (`"additive"`).
        outliers: `"drop"`, `"refuse"` or `"keep"` the bids that lie beyond the 5th or 95th percentile by over six times
            its distance from the median.
        trim: Instead, leave out this share of bids in each tail. It biases the answers, and serves to reproduce
            studies that do so.
        priors: NumPyro distributions to replace those of the sites `level`, `log_spread`, `tails`, `shape`,
            `cell_level`, `cell_spread` and `cell_shape`.
    """

    _: KW_ONLY
    procurement: bool = False
    rivals: str = "known"
    heterogeneity: str = "multiplicative"
    outliers: str = "drop"
    trim: float = 0.0
    priors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        require_one_of("procurement", self.procurement, (False, True))
        require_one_of("rivals", self.rivals, ("known", "unknown"))
        require_one_of("heterogeneity", self.heterogeneity, ("multiplicative", "additive"))
        require_one_of("outliers", self.outliers, ("drop", "refuse", "keep"))
        if not isinstance(self.trim, Real) or not 0 <= self.trim <= 0.25:
            raise DataError(f"trim= is a share between 0 and 0.25, such as 0.05, not {self.trim!r}.")
        check_priors(self.priors, SITES)

    @property
    def numpyro_model(self) -> Callable[[Any], None]:
        """The NumPyro function, to be called with `prepare(data)`."""
        return first_price_model

    @in_float64
    def prepare(self, data: BidData) -> dict[str, Any]:
        """The arrays and priors that `numpyro_model` reads."""
        return Estimation(self, _checked(data), "mcmc", 0, np.random.default_rng(0)).pilot().data

    def check_scenarios(self, data: BidData, scenarios: Sequence[Any]) -> None:
        """Raise the `DataError` that these scenarios would raise after a fit, without waiting for one."""
        Rules.observed(data, prepare(_checked(data), self, 1)[0]).after(scenarios).require_identified()

    @collective()
    @resumable
    @in_float64
    def fit(
        self, data: BidData, method: str = "mcmc", *, bandwidth: float | None = None, **options: Any
    ) -> FirstPriceFit:
        """Estimate the distribution of bids, and from it each bidder's value.

        Args:
            data: The bids.
            method: `"mcmc"` or `"svi"` for the NumPyro model, or `"gpv"` for the nonparametric inversion. Its
                intervals come from `chains * draws` bootstrap samples of whole auctions, 400 unless given.
            bandwidth: For `"gpv"`: the kernel's width at the median, in normal scores of the bid's rank. Left out, it
                is chosen by Mallows' Cp.
            **options: See `Settings`.
        """
        require_one_of("method", method, ("mcmc", "svi", "gpv"))
        if bandwidth is not None:
            require_number("bandwidth=", bandwidth, positive=True)
            if method != "gpv":
                raise DataError(f"bandwidth= applies to method='gpv', not to method={method!r}.")
        if method == "gpv":
            if self.priors:
                raise DataError("method='gpv' has no priors. Remove priors=, or use method='mcmc'.")
            options["draws"] = _BOOTSTRAP_DRAWS if options.get("draws") is None else options["draws"]
        settings = Settings.of("svi" if method == "gpv" else method, options)
        rng = np.random.default_rng(settings.seed)
        estimation = Estimation(self, _checked(data), method, settings.chains * settings.kept, rng)
        fit = estimation.by_kernel(settings, bandwidth) if method == "gpv" else estimation.by_sieve(settings)
        fit.warn_of_problems()
        return fit


def _checked(data: Any) -> BidData:
    if not isinstance(data, BidData):
        raise DataError(f"FirstPrice takes BidData(table, auction=..., bid=...), not {type(data).__name__}.")
    return data
