"""The position auction with uncertain scores and entry (Athey and Nekipelov 2012)."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from structural.auctions.position.evidence import gather
from structural.auctions.position.fits import PositionFit
from structural.auctions.position.logs import SearchLog
from structural.auctions.position.market import Market
from structural.auctions.position.program import SITES, model_data, position_model, report, rough_estimates
from structural.auctions.position.rules import apply
from structural.auctions.position.valuation import review
from structural.auctions.posteriors import draw_posterior, split_sites
from structural.auctions.priors import check_priors
from structural.auctions.scenarios import POSITION_FORMATS, AuctionFormat, require_number
from structural.distributed.calls import collective
from structural.distributed.checkpoints import resumable
from structural.errors import DataError, require_count, require_one_of
from structural.inference.estimates import Estimates
from structural.inference.fits import posterior_findings
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.inference.starts import laplace, posterior_slope
from structural.numerics.precision import in_float64, to_device
from structural.storable import storable


@storable
@dataclass(frozen=True)
class PositionAuction:
    """Advertisers hold one bid per click over many queries, in each of which entrants and scores are random.

    Attributes:
        format: The payment rule under which the log was made: `"gsp"`, `"vcg"` or `"pay_per_bid"`.
        slots: The number of positions. Left out, it is the lowest position in the log.
        reserve: The least price per click.
        rank_reserve: The least bid times score that is shown.
        priors: NumPyro distributions to replace those of the sites `entry` (a logit), `score`, `score_sd` and
            `clickability` (logs), `position` (the logit of the share of clicks kept one position lower),
            `query_variance` and `score_signal`.
    """

    format: str = "gsp"
    _: KW_ONLY
    slots: int | None = None
    reserve: float = 0.0
    rank_reserve: float = 0.0
    priors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", AuctionFormat(self.format).among(POSITION_FORMATS))
        if self.slots is not None:
            require_count("slots", self.slots, 1)
        require_number("reserve=", self.reserve)
        require_number("rank_reserve=", self.rank_reserve)
        check_priors(self.priors, SITES)

    @property
    def numpyro_model(self) -> Callable[[Any], None]:
        """The NumPyro function, to be called with `prepare(data)`."""
        return position_model

    @in_float64
    def prepare(self, data: SearchLog) -> dict[str, Any]:
        """The arrays and priors that `numpyro_model` reads."""
        return model_data(gather(_checked(data), self)[0], self.priors or {})

    def check_scenarios(self, data: SearchLog, scenarios: Sequence[Any]) -> None:
        """Raise the `DataError` that these scenarios would raise after a fit, without waiting for one."""
        ones, effects = np.ones(len(_checked(data).advertisers)), 0.9 ** np.arange(data.positions.max())
        market = Market(effects, ones, ones, ones, ones, 0.0, 0.0, ones, self.format, self.reserve, self.rank_reserve)
        apply(market, scenarios, data.advertisers)

    @collective()
    @resumable
    @in_float64
    def fit(self, data: SearchLog, method: str = "mcmc", *, simulations: int = 1024, **options: Any) -> PositionFit:
        """Estimate position effects, clickability, scores and entry, from which values follow.

        Args:
            data: The log.
            method: `"mcmc"` or `"svi"`.
            simulations: How many queries are simulated for each advertiser in each draw. Every draw has its own, so
                intervals include the simulation error, and more make them a little narrower.
            **options: See `Settings`.
        """
        require_one_of("method", method, ("mcmc", "svi"))
        require_count("simulations", simulations, 64)
        settings = Settings.of(method, options)
        evidence, findings = gather(_checked(data), self)
        arrays, rough = to_device(model_data(evidence, self.priors or {})), rough_estimates(evidence)
        program = Program.of(position_model, arrays)
        start = program.spread(lambda site: rough[site.name])
        guess = laplace(posterior_slope(program, arrays), start, np.full(start.size, 0.01), settings.progress)
        posterior = draw_posterior(program, arrays, settings, guess)
        advertisers = tuple(data.advertisers.tolist())
        sites = split_sites(posterior.positions, {site.name: (site.size,) for site in program.sites})
        estimates = Estimates.from_draws(*report(sites, advertisers))
        findings = posterior_findings(posterior, estimates, settings) + findings
        fit = PositionFit(
            settings=settings,
            estimates=estimates,
            log_likelihood=None,
            statistics=posterior.statistics,
            findings=(),
            model=self,
            advertisers=advertisers,
            bids=data.bids,
            evidence=evidence,
            entrants=data.entrants(),
            simulations=simulations,
            bounds=np.full((len(advertisers), 4), np.nan),
        )
        bounds, checks = review(fit)
        fit = dataclasses.replace(fit, bounds=bounds, findings=(*findings, *checks))
        fit.warn_of_problems()
        return fit


def _checked(data: Any) -> SearchLog:
    if not isinstance(data, SearchLog):
        raise DataError(f"PositionAuction takes SearchLog(table), not {type(data).__name__}.")
    return data
