"""What a fit knows of the users of some visits, one draw at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from structural.demand.market import Market
from structural.errors import DataError, listing
from structural.results.result import Finding
from structural.shopping.keys import positions
from structural.shopping.latent import habits
from structural.shopping.latent.guides import each_draw, sampled
from structural.shopping.places import economics, reports
from structural.shopping.places.data import Visits, coordinates
from structural.shopping.places.demand import PlaceDemand, PlaceParameters
from structural.shopping.places.economics import OF_PLACES

_CELLS, _MIN_USERS = 2**19, 2**9


@dataclass(frozen=True, eq=False)
class Visitors:
    """The users of `visits`, which lists the same places as the `fit`."""

    fit: Any
    visits: Visits
    reach: float | None

    def __post_init__(self) -> None:
        fitted, own = self.fit.data.arrays, self.visits
        if (
            len(own.places) != len(fitted.places)
            or (positions(own.places, fitted.places) != np.arange(len(own.places))).any()
        ):
            odd = listing(own.places.astype(str).symmetric_difference(fitted.places.astype(str)))
            raise DataError(
                f"These data and the fit list different places ({odd}). Fit with every place in places=, and mark "
                "those that open or close with 'opened' and 'closed'."
            )
        ratio = own.distance[own.user, own.place].mean() / self.fit.travel.typical
        if len(own.user) >= 100 and not 0.2 < ratio < 5:
            raise DataError(f"These visits are {ratio:.3g} times as long as the fitted ones. Use the same unit.")

    @property
    def demand(self) -> PlaceDemand:
        return PlaceDemand(self.fit.columns, self.fit.travel, self.visits.axes, self.reach or np.inf)

    @cached_property
    def market(self) -> Market:
        """The places that are open in the last period."""
        visits, columns = self.visits, self.fit.columns
        features = dict(
            zip(columns.names, (columns.standardised(visits.table) * columns.spread + columns.centre).T, strict=True)
        )
        if visits.axes:
            features |= dict(zip(visits.axes, coordinates(visits.table, visits.axes, "places"), strict=True))
        return Market(visits.places, np.ones(len(visits.places)), available=visits.open[-1], features=features)

    @cached_property
    def weights(self) -> np.ndarray:
        """Each user's part of the visits. Those with nothing open within reach have none."""
        weights = np.bincount(self.visits.user) * (np.isfinite(self.visits.distance) @ self.visits.open[-1])
        return weights / weights.sum()

    @cached_property
    def chunks(self) -> list[np.ndarray]:
        return np.array_split(np.arange(len(self.visits.users)), -(-self.visits.distance.size // _CELLS))

    @property
    def size(self) -> int:
        """How many users a draw holds."""
        return min(len(self.visits.users), max(_MIN_USERS, _CELLS // len(self.visits.places)))

    def draw(self, rng: np.random.Generator, interest: Any = 1.0, extra: int = 0) -> PlaceParameters:
        """For all the users or, if they are many, a sample that leans to those of most `interest`."""
        if self.size == len(self.weights):
            return self.draw_for(np.flatnonzero(self.weights), self.weights[self.weights > 0], rng, extra)
        users, weights = sampled(self.weights, interest, self.size, rng)
        users, repeats = np.unique(users, return_inverse=True)
        return self.draw_for(users, np.bincount(repeats, weights), rng, extra)

    def draw_for(self, users: np.ndarray, weights: Any, rng: np.random.Generator, extra: int = 0) -> PlaceParameters:
        """With habits for `extra` new places."""
        fit, rows, visits = self.fit, self.rows[users], self.visits
        values = fit.guides.of(user=rows).draw(rng)
        logs = np.zeros((len(users), len(visits.places) + extra), np.float32)
        if fit.exposure is not None:
            chosen, expected = (
                np.pad(part * (rows[:, None] >= 0), ((0, 0), (0, extra))) for part in self._history(values, rows)
            )
            logs = habits.log_draw(np.exp(values["log_habit_shape"][0, 0]), chosen, expected, rng)
        for name in OF_PLACES:
            noise = rng.standard_normal(values[f"{name}_loadings"].shape)
            drawn = reports.loadings(fit.guides, name, values[name], values[f"sd[{name}]"], self._features, noise)
            values[f"{name}_loadings"] = drawn.astype(np.float32)
            values[name] = values[name] - self._features @ values[f"{name}_loadings"]
        return PlaceParameters(values, weights, logs, visits.distance[users], visits.homes[:, users])

    def rates(self, users: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
        """By `[draw, user, place]`, the probabilities if every place were open."""
        market = self.market.replace(available=np.ones_like(self.market.available))
        travels = (self.demand.travels(self.draw_for(users, None, rng), market) for _ in range(draws))
        return np.stack([economics.choose(found.utility, found.available)[0] for found in travels])

    def chances(self, draws: int, seed: int, reduce: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """`reduce` of the probability by `[draw, visit]` that each visit went where it did."""
        visits, is_open = self.visits, self.visits.open.T.astype(np.float32)
        by_user = np.argsort(visits.user, kind="stable")
        parts = np.split(by_user, np.searchsorted(visits.user[by_user], [users[0] for users in self.chunks[1:]]))

        def of_chunk(at: int, rng: np.random.Generator) -> np.ndarray:
            users, own = self.chunks[at], parts[at]
            user, place, spell = visits.user[own] - users[0], visits.place[own], visits.spell[own]
            drawn = (self.rates(users, 1, rng)[0] for _ in range(draws))
            return reduce(np.array([one[user, place] / ((one @ is_open)[user, spell] + 1e-30) for one in drawn]))

        return np.concatenate(each_draw(of_chunk, len(parts), seed, "Scoring"), axis=-1)[..., np.argsort(by_user)]

    def extrapolations(self, features: Mapping[str, np.ndarray]) -> list[Finding]:
        """A problem if any of these features or coordinates is further outside the places' range than half of it."""
        listed = {name: self.market.features[name] for name in features}
        far = [
            name
            for name, values in features.items()
            if (abs(values - np.clip(values, listed[name].min(), listed[name].max())) > np.ptp(listed[name]) / 2).any()
        ]
        message = f"The new {listing(far)} is far outside the range of the listed places, so the data say little of it."
        return [Finding(message, problem=True)] * bool(far)

    @cached_property
    def rows(self) -> np.ndarray:
        """Each user's position in the fit, or -1."""
        return positions(self.visits.users, self.fit.data.arrays.users)

    @cached_property
    def _features(self) -> np.ndarray:
        return self.fit.columns.standardised(self.fit.data.arrays.table).astype(np.float32)

    @cached_property
    def _counts(self) -> Any:
        return self.fit.data.arrays.counts()

    def _history(self, values: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The fitted visits by `[user, place]`, and those that this draw expects."""
        fit, fitted = self.fit, self.fit.data.arrays
        near = np.isfinite(distance := fitted.distance[rows])
        shares = economics.choose(economics.utility(values, fit.travel.term(np.where(near, distance, 0))), near)[0]
        return self._counts[rows].toarray(), shares * (fit.exposure[rows] @ fitted.open)
