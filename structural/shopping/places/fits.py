"""A fitted travel-time factorization."""

from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
import pandas as pd
import xarray as xr

from structural.demand.market import Market
from structural.errors import DataError, require_count, warn
from structural.inference.fits import Fit
from structural.numerics.memory import require_memory
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import on_request
from structural.results.table import Table
from structural.shopping.columns import Columns
from structural.shopping.data import require_draws
from structural.shopping.forecasts import FLOOR
from structural.shopping.latent.guides import Guides, each_draw
from structural.shopping.latent.labels import located, table_of_draws
from structural.shopping.places import economics, openings
from structural.shopping.places.data import PlaceData, require_place_data
from structural.shopping.places.demand import PlaceDemand, PlaceParameters
from structural.shopping.places.economics import Travel
from structural.shopping.places.visitors import Visitors
from structural.storable import storable

_DRAWS = 32
_STATISTICS = ("mean distance", "visits over twice the mean distance", "places per user")


@storable
@dataclass(frozen=True, eq=False, repr=False)
class PlacesFit(Fit):
    """A fitted `TravelTimeFactorization`.

    Its summary has `sensitivity`, the typical fall in utility per unit of log distance, and `appeal[feature]`: the
    utility that goes with one unit more of a number, or with a category against the average place.

    Attributes:
        model: The model that was fitted.
        data: The data it was fitted to.
        trace: The evidence lower bound, learning rate and seconds by epoch.
    """

    model: Any
    data: PlaceData
    columns: Columns
    travel: Travel
    guides: Guides
    exposure: np.ndarray | None
    trace: pd.DataFrame

    @property
    def title(self) -> str:
        return f"Travel-time factorization, fitted by SVI to {repr(self.data).partition(': ')[2]}"

    def predict(self, data: PlaceData | None = None, *, seed: int = 0) -> pd.DataFrame:
        """Users x places: where a visit goes, among the places open in the last period of `data`."""
        visitors = self.visitors(data)
        visits = visitors.visits

        def chances(at: int, rng: np.random.Generator) -> np.ndarray:
            rates = visitors.rates(visitors.chunks[at], _DRAWS, rng) * visits.open[-1]
            return (rates / np.maximum(rates.sum(axis=2, keepdims=True), 1e-30)).mean(axis=0, dtype=float)

        return pd.DataFrame(
            np.vstack(each_draw(chances, len(visitors.chunks), seed, "Predicting")), visits.users, visits.places
        )

    def score(self, held_out: PlaceData, *, seed: int = 0) -> pd.Series:
        """The mean predictive log-likelihood of a visit's `place`. A new user is predicted from the population."""
        visitors = self.visitors(require_place_data(held_out, "score()"))
        if (visitors.rows < 0).all():
            warn("No user of these visits was in the fit, so each is scored as a new user. Check the users' labels.")
        if shared := held_out.shared_with(self.data):
            warn(f"{shared:,} of these {len(held_out.visits):,} visits were also fitted, which flatters the score.")
        found = visitors.chances(_DRAWS, seed, lambda chances: chances.mean(axis=0, dtype=float))
        return pd.Series({"place": np.log(np.maximum(found, FLOOR)).mean()}, name="log_likelihood")

    def elasticities(self, *, draws: int = 200, seed: int = 0) -> Table:
        """For each open place, the percentage change in its visits if everyone were 1% further from it."""

        def of_draw(visitors: Visitors, parameters: PlaceParameters) -> np.ndarray:
            found = visitors.demand.travels(parameters, visitors.market)
            chances = economics.choose(found.utility, found.available)[0]
            felt = found.sensitivity * self.travel.slope(found.distance) * found.distance
            return -(parameters.weights @ (chances * (1 - chances) * felt)) / np.maximum(
                parameters.weights @ chances, 1e-30
            )

        return self._by_place("elasticity", of_draw, draws, seed)

    def willingness_to_travel(
        self, over: Any = None, *, distance: float | None = None, draws: int = 200, seed: int = 0
    ) -> Table:
        """For each open place, how much further the median user would go for it than for another.

        Args:
            over: The other place; by default the user's median place.
            distance: How far away the other place is; by default the mean length of a visit.
            draws, seed: For the intervals.
        """
        other = None if over is None else located([over], self.data.arrays.places, "place", "over=")
        distance = self.travel.typical if distance is None else distance
        if not (isinstance(distance, int | float | np.number) and 0 <= distance < np.inf):
            raise DataError(f"distance= is how far away the other place is, so it cannot be {distance!r}.")
        term = self.travel.term(np.array(distance))

        def of_draw(visitors: Visitors, parameters: PlaceParameters) -> np.ndarray:
            found = visitors.demand.travels(parameters, visitors.market)
            there = found.utility + found.sensitivity * (self.travel.term(found.distance) - term)
            rival = np.median(there, axis=1, keepdims=True) if other is None else there[:, other]
            even = np.quantile(
                (there - rival) / found.sensitivity, 0.5, 0, weights=parameters.weights, method="inverted_cdf"
            )
            return np.maximum(self.travel.distance(term + even), 0) - distance

        return self._by_place("willingness_to_travel", of_draw, draws, seed)

    def openings(self, sites: Any = None, kinds: Any = None, *, draws: int = 200, seed: int = 0) -> Table:
        """The share of all visits that one new place would win, for each site and kind, best first.

        The intervals include the quality that features do not show, as it varies among the existing places.

        Args:
            sites: A table of coordinates, labelled by its index or a column `site`; or existing places, to open next
                door to. By default every place.
            kinds: A table or dict of features, or the name of a feature whose every category is to be tried. Features
                that are left out are at their means.
            draws, seed: For the intervals.
        """
        require_draws(draws, seed)
        return openings.shares(self.visitors(), sites, kinds, draws, seed)

    def posterior_predictive(self, draws: int = 100, seed: int = 0) -> PredictiveCheck:
        """Compare how far users go, and to how many places, with visits simulated from the fit."""
        require_draws(draws, seed)
        visitors, visits = self.visitors(), self.data.arrays
        users = np.sort(np.random.default_rng(seed).permutation(len(visits.users))[: visitors.size])
        distance, by_spell = np.nan_to_num(visits.distance[users], posinf=0), visits.by_spell()[users].astype(int)

        def statistics(counts: np.ndarray) -> list[float]:
            means = [(counts * part).sum() / counts.sum() for part in (distance, distance > 2 * self.travel.typical)]
            return [*means, (counts > 0).sum() / len(users)]

        def simulated(_: int, rng: np.random.Generator) -> list[float]:
            rates = visitors.rates(users, 1, rng)[0].astype(float)
            chances = ((rates + 1e-300) * is_open / ((rates + 1e-300) @ is_open)[:, None] for is_open in visits.open)
            return statistics(sum(map(rng.multinomial, by_spell.T, chances), np.zeros(rates.shape)))

        observed = np.array(statistics(visits.counts()[users].toarray()), float)
        return PredictiveCheck(
            "posterior", _STATISTICS, observed, np.array(each_draw(simulated, draws, seed, "Simulating"))
        )

    def parameter_draws(self, draws: int, seed: int = 0) -> PlaceParameters:
        require_count("draws", draws, 1)
        visitors = self.visitors()
        require_memory(2.0 * draws * visitors.visits.distance.size, f"{draws:,} draws of habits", "Ask for fewer.")
        everyone = (np.arange(len(visitors.weights)), visitors.weights)
        found = each_draw(lambda _, rng: visitors.draw_for(*everyone, rng), draws, seed, "Draws")
        return jax.tree.map(lambda *own: np.stack(own), *found)

    def market(self, data: PlaceData | None = None) -> Market:
        """The places with their features and coordinates. Those open in the last period are available."""
        return self.visitors(data).market

    def one_price_market(self, market: Market) -> NoReturn:
        raise DataError("A model of places has no prices to set. Ask about Remove, Introduce or FeatureChange.")

    def demand_for(self, market: Market, evaluations: int = 1) -> PlaceDemand:
        return self.visitors().demand

    def visitors(self, data: PlaceData | None = None) -> Visitors:
        data = self.data if data is None else require_place_data(data, "The fit")
        return Visitors(self, data.arrays, data.reach)

    def _by_place(self, quantity: str, of_draw: Any, draws: int, seed: int) -> Table:
        require_draws(draws, seed)
        visitors, visits = self.visitors(), self.data.arrays
        found = np.array(each_draw(lambda _, rng: of_draw(visitors, visitors.draw(rng)), draws, seed, "Draws"))
        return table_of_draws(quantity, found[:, visits.open[-1], None], visits.places[visits.open[-1]])

    def _data_groups(self) -> dict[str, xr.Dataset]:
        shape = (*self.estimates.draws.shape[:2], len(self.data.visits))

        def pointwise() -> np.ndarray:
            what = f"The log-likelihood of {shape[2]:,} visits under {shape[0] * shape[1]:,} draws"
            require_memory(2.5 * np.prod(shape, dtype=float), what, "Fit with fewer draws=, or use fit.score().")
            return np.log(np.maximum(self.visitors().chances(shape[0] * shape[1], self.settings.seed), FLOOR))

        return {
            "log_likelihood": xr.Dataset({"place": on_request(("chain", "draw", "visit"), shape, float, pointwise)}),
            "observed_data": xr.Dataset({"place": ("visit", self.data.arrays.place)}),
        }
