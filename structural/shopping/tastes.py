"""One category under draws of a fit: users' tastes, and what they buy on given occasions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from structural.numerics.threads import map_threads
from structural.shopping import economics, timing
from structural.shopping.design import Design, Inputs
from structural.shopping.posterior import Sampler
from structural.shopping.structure import Structure
from structural.storable import storable

Value = TypeVar("Value")
# Draws x items x occasions at once: small enough for the processor's cache.
_CHUNK = 2**18


@storable
@dataclass(frozen=True, eq=False)
class Affinity:
    """A Poisson factorization's factors, as controls. The last user is the average one, and stands for new users.

    Items and categories are scaled so that the average user's rate is one.
    """

    users: np.ndarray
    items: np.ndarray
    categories: np.ndarray


class Tastes(NamedTuple):
    """`taste` and `sensitivity` are by `[draw, item, user]`, `reference` and `appeal` by `[draw, user]`."""

    taste: np.ndarray
    sensitivity: np.ndarray
    reference: np.ndarray
    appeal: Any


class Aisle:
    """Users and periods are positions in the panel of `inputs`. Before the category stage, only choices are known."""

    def __init__(
        self,
        sampler: Sampler,
        structure: Structure,
        design: Design,
        affinity: Affinity | None,
        inputs: Inputs,
        category: int,
    ) -> None:
        self.sampler, self.design, self.inputs, self.category = sampler, design, inputs, category
        self.items = np.arange(*inputs.panel.category_starts[category : category + 2])
        self._chunk = max(16, _CHUNK // (sampler.draws * len(self.items)))
        self._affinity, self._complete = affinity, "category_intercept" in sampler.posterior.tables
        self._tables = (*structure.item_tables, *(structure.category_tables if self._complete else ()))
        rows = {
            "item": self.items,
            "category": np.array([category]),
            "all": np.array([0]),
            "period": inputs.period_rows,
        }
        self._values = {t.name: sampler.table(t.name, rows[t.axis]) for t in self._tables if t.axis != "user"}
        self._values["attributes"] = design.attributes[self.items].astype(np.float32)
        self.slopes = economics.control_slopes(self._values, structure.control_names, structure.control_units)
        self.nesting = self._values["lambda"][:, 0] if structure.nested else np.ones((sampler.draws, 1), np.float32)
        self.offers = tuple(
            np.ascontiguousarray(part[..., self.items].swapaxes(-1, -2))
            for part in (inputs.price_term, inputs.controls, inputs.panel.available)
        )

    @cached_property
    def period_effects(self) -> np.ndarray:
        """`[draw, period]`."""
        posterior, rows = self.sampler.posterior, self.inputs.period_rows
        own = self.sampler.table("category_period", rows, np.array([self.category]))
        effects = (self._values["period_effect"] + own)[..., 0]
        if posterior.period_slopes is None:
            return effects
        slopes = posterior.period_slopes[:, self.category]
        return effects - np.append(slopes, slopes.mean())[rows] * (
            self.nesting - posterior.tables["lambda"].values[:, self.category].mean()
        )

    def tastes(self, users: np.ndarray) -> Tastes:
        sampler, rows, affinity = self.sampler, self.inputs.user_rows[users], self._affinity
        values = self._values | {t.name: sampler.table(t.name, rows) for t in self._tables if t.axis == "user"}
        values |= {"one": np.ones((len(users), 1), np.float32), "demographics": self.inputs.demographics[users]}
        taste = economics.total(economics.taste_terms(values))
        if affinity is not None:
            taste += values["affinity"] * economics.affinity(affinity.items[self.items], affinity.users[rows])
        sensitivity = np.exp(economics.total(economics.sensitivity_terms(values)))
        taste = sampler.with_residual("residual", taste, rows, self.items, sensitivity)
        # Purchases fix the sum of appeal and the usual lift. Drawn apart, high sensitivities would buy too much.
        moments = sampler.posterior.price_moments
        usual = taste if moments is None else taste + timing.usual_lift(sensitivity, *moments[:, self.items, None])
        reference = economics.reference_value(usual, self.design.presence[self.items].astype(np.float32))
        if not self._complete:
            return Tastes(taste, sensitivity, reference, None)
        appeal, own = economics.total(economics.appeal_terms(values)), np.array([self.category])
        if affinity is not None:
            appeal += values["category_affinity"] * economics.affinity(affinity.categories[own], affinity.users[rows])
        appeal = sampler.with_residual("category_residual", appeal, rows, own)[:, 0]
        return Tastes(taste, sensitivity, reference, appeal - self.nesting * reference)

    def chunks(self, users: np.ndarray) -> list[np.ndarray]:
        return np.split(users, np.arange(self._chunk, len(users), self._chunk))

    def sweep(self, function: Callable[["Moments"], Value], occasions: np.ndarray) -> list[Value]:
        """`function` of these occasions of the panel, given in order, in chunks of whole users."""
        if self._complete:
            self.period_effects  # noqa: B018
        users = self.inputs.panel.occasion_user[occasions]
        chunks = np.split(occasions, np.unique(np.searchsorted(users, users[:: self._chunk]))[1:])
        return map_threads(lambda chunk: function(Moments(self, chunk)), chunks)


class Moments:
    """Some occasions under every draw. Arrays are by `[draw, item, occasion]` or `[draw, occasion]`."""

    def __init__(self, aisle: Aisle, occasions: np.ndarray) -> None:
        self.aisle, self.occasions = aisle, occasions
        self.users, self._own = np.unique(aisle.inputs.panel.occasion_user[occasions], return_inverse=True)
        self.periods = aisle.inputs.panel.occasion_period[occasions]
        self._tastes = aisle.tastes(self.users)
        self.price_term, self._controls, self.available = (
            np.take(part, self.periods, axis=-1) for part in aisle.offers
        )
        self.sensitivity = self._spread(self._tastes.sensitivity)

    def choose(self, price_term: np.ndarray | None = None) -> economics.Choice:
        prices = self.price_term if price_term is None else price_term
        utility = economics.utility(
            self._spread(self._tastes.taste), self.sensitivity, prices, self.aisle.slopes, self._controls
        )
        return economics.choose(utility, self.available)

    def buy(self, choice: economics.Choice) -> np.ndarray:
        """The probability of a purchase in the category, on one trip."""
        appeal = self._spread(self._tastes.appeal) + np.take(self.aisle.period_effects, self.periods, axis=-1)
        return economics.logistic(economics.purchase_odds(appeal, self.aisle.nesting, choice.inclusive))

    def probabilities(self, price_term: np.ndarray | None = None) -> np.ndarray:
        choice = self.choose(price_term)
        return choice.within * self.buy(choice)[:, None]

    def lift(self) -> np.ndarray:
        """The posterior mean of the inclusive value less its reference; zero with nothing on offer."""
        gain = self.choose().inclusive - self._spread(self._tastes.reference)
        return np.where(self.available.any(axis=0), gain, 0).mean(axis=0)

    def by_user(self, values: np.ndarray) -> np.ndarray:
        """Sums over each user's occasions."""
        return np.add.reduceat(values, np.flatnonzero(np.diff(self._own, prepend=-1)), axis=-1)

    def _spread(self, by_user: np.ndarray) -> np.ndarray:
        return np.take(by_user, self._own, axis=-1)
