"""The steps from bids to a fit."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from structural.auctions.posteriors import draw_posterior, split_sites
from structural.auctions.sealed.checks import dependence, equilibrium_findings, misfit_finding
from structural.auctions.sealed.data import BidData
from structural.auctions.sealed.fits import FirstPriceFit
from structural.auctions.sealed.histograms import histograms, resampled_ranks
from structural.auctions.sealed.inversion import BidQuantiles, implied_values
from structural.auctions.sealed.kernel import smooth_bids
from structural.auctions.sealed.pilot import Pilot, fit_pilot
from structural.auctions.sealed.ranks import INNER_RANKS, RANKS
from structural.auctions.sealed.sample import prepare
from structural.auctions.sealed.sieve import Bidding, first_price_model, site_shapes, value_curve
from structural.errors import DataError, listing
from structural.inference.asymptotics import asymptotic_draws
from structural.inference.chains import Posterior
from structural.inference.estimates import Estimates, Variable
from structural.inference.fits import posterior_findings
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.numerics.interpolation import node_weights
from structural.numerics.memory import require_memory
from structural.numerics.precision import to_device
from structural.results.result import Finding

if TYPE_CHECKING:
    from structural.auctions.sealed.model import FirstPrice

_REPORTED = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
_KEPT_CURVES = 1000
_LEAST_FOR_KERNEL = 40


class Estimation:
    """Arrays by draw have the point estimate in their first row."""

    def __init__(self, model: "FirstPrice", data: BidData, method: str, draws: int, rng: np.random.Generator) -> None:
        self.model, self.data, self.method, self.draws, self.rng = model, data, method, draws, rng
        self.sample, self.findings = prepare(data, model, _LEAST_FOR_KERNEL if method == "gpv" else 1)
        sample, self.auction = self.sample, data.auctions[0]
        if missing := [label for group, label in enumerate(data.groups[1]) if group not in sample.cells[:, 1]]:
            raise DataError(f"Too few bids of the groups {listing(missing)} can be used. Merge them with others.")
        require_memory(8 * draws * len(sample.cells) * RANKS.size, f"{draws:,} draws", "Ask for fewer draws.")
        self.cells = histograms(sample, self.auction)
        self.entries = [market.draw_entry(draws, rng, binding=sample.binding) for market in sample.markets]
        self.dependence = dependence(sample, self.cells, data)
        self.resampled = resampled_ranks(self.cells, self.auction, draws if method == "gpv" else 200, rng)
        self.findings += equilibrium_findings(
            sample, self.cells, [part[:200] for part in self.resampled], self.entries, rng
        )
        self.findings += [*self.dependence.findings, *self._reserve_findings()]

    def pilot(self) -> Pilot:
        return fit_pilot(self.sample, self.cells, self.entries, self.dependence, self.model.priors or {})

    def by_kernel(self, settings: Settings, bandwidth: float | None) -> FirstPriceFit:
        quantiles = smooth_bids(self.cells, self.resampled, bandwidth)
        return self._fit(settings, lambda rows: BidQuantiles(quantiles.bids[rows], quantiles.slopes[rows]), None)

    def by_sieve(self, settings: Settings) -> FirstPriceFit:
        pilot, sample = self.pilot(), self.sample
        arrays = to_device(pilot.data)
        posterior = draw_posterior(Program.of(first_price_model, arrays), arrays, settings, pilot.guess)
        self.findings.append(misfit_finding(pilot.misfit, pilot.freedom))
        positions = posterior.positions.reshape(self.draws, -1)
        positions = np.vstack([positions.mean(axis=0), positions])
        shapes = site_shapes(len(self.data.groups[1]), len(self.cells))
        maps = [Bidding.at(INNER_RANKS, self.entries[market], group, sample.binding) for market, group in sample.cells]

        def quantiles(rows: slice) -> BidQuantiles:
            curves = value_curve(split_sites(positions[rows], shapes), pilot.data, np).swapaxes(0, 1)
            parts = [(curve @ own.bids.T, curve @ own.slopes.T) for curve, own in zip(curves, maps, strict=True)]
            return BidQuantiles(*(np.stack(part, axis=1) for part in zip(*parts, strict=True)))

        return self._fit(settings, quantiles, posterior)

    def _fit(
        self, settings: Settings, quantiles: Callable[[slice], BidQuantiles], posterior: Posterior | None
    ) -> FirstPriceFit:
        sample = self.sample
        bids, values = np.empty((2, 1 + self.draws, len(self.cells), RANKS.size))
        for start in range(0, len(bids), 512):
            rows = slice(start, start + 512)
            block = quantiles(rows).within(self.cells)
            bids[rows], values[rows] = block.bids, implied_values(sample, block, [e.rows(rows) for e in self.entries])
        excluded = np.stack([entry.excluded for entry in self.entries], axis=1)
        variables, reported = self._report(bids, values, excluded)
        draws = reported[1:].reshape(settings.chains, settings.kept, -1)
        estimates = Estimates.from_draws(variables, draws)
        findings = self.findings + self._cost_findings(values[0])
        if posterior is None:
            estimates = Estimates(estimates.variables, draws, reported[0], estimates.std_error, estimates.normal)
        else:
            findings = posterior_findings(posterior, estimates, settings) + findings
            bids[0], values[0] = (
                np.median(part[1 :: 1 + self.draws // _KEPT_CURVES], axis=0) for part in (bids, values)
            )
        thinning = -(-self.draws // _KEPT_CURVES)
        kept = np.append(0, 1 + np.arange(self.draws).reshape(settings.chains, -1)[:, ::thinning])
        return FirstPriceFit(
            settings=settings,
            estimates=estimates,
            log_likelihood=None,
            statistics={} if posterior is None else posterior.statistics,
            findings=tuple(findings),
            model=self.model,
            data=self.data,
            estimator=self.method,
            sample=sample,
            bids=bids[kept],
            values=values[kept],
            excluded=excluded[kept],
            thinning=thinning,
        )

    def _report(self, bids: np.ndarray, values: np.ndarray, excluded: np.ndarray) -> tuple[list[Variable], np.ndarray]:
        """Quantiles of values and of margins in money, each averaged over the auctions of a group's bids."""
        sample, labels, names = self.sample, self.data.groups[1], self.data.design[1]
        used = sample.cell >= 0
        member = sample.cells[:, 1] == np.arange(len(labels))[:, None]
        sizes = sample.sizes
        share = member / (member @ sizes)[:, None]
        shift, scale = (
            np.bincount(sample.cell[used], part[self.auction[used]]) for part in (sample.shift, sample.scale)
        )
        ranks = _REPORTED if sample.sign > 0 else 1 - _REPORTED
        pick = np.stack([node_weights(rank[None], np.ones(1), RANKS) for rank in ranks], axis=1)
        own, offered = ((share * scale) @ (part @ pick) for part in (values, bids))
        by_group = (("group", tuple(labels)),) * (self.data.group is not None)
        axes = (*by_group, ("quantile", tuple(f"{rank:.0%}" for rank in _REPORTED)))
        variables = [Variable("value" if sample.sign > 0 else "cost", axes), Variable("margin", axes)]
        parts = [sample.sign * (own + (share @ shift)[:, None]), own - offered]
        if sample.binding and self.model.rivals == "known":
            variables.append(Variable("kept_away", by_group))
            parts.append(excluded[:, sample.cells[:, 0], sample.cells[:, 1]] @ (share * sizes).T)
        if names:
            variables.append(Variable("effect", (("covariate", names),)))
            parts.append(
                np.vstack(
                    [
                        sample.coefficients,
                        asymptotic_draws(sample.coefficients, sample.covariance, self.draws, self.rng),
                    ]
                )
            )
        return variables, np.hstack([part.reshape(len(values), -1) for part in parts])

    def _reserve_findings(self) -> list[Finding]:
        if self.data.reserves is None:
            return []
        if not self.sample.binding:
            return [Finding("The reserve does not bind: it is taken to have kept no bidder away.")]
        if self.model.rivals == "unknown":
            return [
                Finding("The reserve binds. Auctions with no bid are not seen, so figures are per auction with a bid.")
            ]
        source = (
            "as given"
            if self.data.potential is not None
            else f"taken to be {self.sample.bidders[0].sum()} in every auction, the most bids seen"
        )
        return [Finding(f"The reserve binds. The number of potential bidders is {source}.")]

    def _cost_findings(self, values: np.ndarray) -> list[Finding]:
        if self.sample.sign > 0:
            return []
        zero, negative = -self.sample.shift / self.sample.scale, 0
        for cell, curve in zip(self.cells, values, strict=True):
            own = np.interp((np.arange(cell.rows.size) + 0.5) / cell.rows.size, RANKS, curve)
            negative += np.sum(own > zero[self.auction[cell.rows]])
        if (share := negative / sum(cell.rows.size for cell in self.cells)) < 0.02:
            return []
        message = (
            f"{share:.0%} of bids imply a negative cost: they are lower than the competition can explain. Check "
            "the covariates, and that the table holds every bid."
        )
        return [Finding(message, problem=True)]
