"""What a fit knows of tastes, as seen from some trips."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from structural.shopping.baskets import economics
from structural.shopping.baskets.data import Baskets
from structural.shopping.baskets.economics import Ahead, Links
from structural.shopping.baskets.pairs import Pairs
from structural.shopping.latent import habits
from structural.shopping.latent.guides import Guides
from structural.storable import storable


@storable
@dataclass(frozen=True, eq=False)
class Tastes:
    """Attributes:
    exposure: By `[user, item]`, the purchases that a rate of one would have brought. None without habits.
    horizon: The items that shoppers think ahead to.
    never_empty: Whether trips without a purchase went unrecorded.
    """

    guides: Guides
    exposure: np.ndarray | None
    horizon: np.ndarray
    never_empty: bool
    pairs: Pairs

    def links(self, values: Any) -> Links:
        return Links.of(values, self.pairs.partners, self.pairs.pair)


@dataclass(frozen=True, eq=False)
class Shoppers:
    """The users and periods of `baskets`. `fitted` are the baskets that the tastes come from."""

    tastes: Tastes
    fitted: Baskets
    baskets: Baskets

    @cached_property
    def guides(self) -> Guides:
        inputs = self.baskets.inputs
        return self.tastes.guides.of(user=inputs.user_rows, period=inputs.period_rows)

    def drawn(self, users: np.ndarray, rng: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """One draw of the tables with these users' rows, and of their tastes by `[user, item]`."""
        values = self.guides.of(user=users).draw(rng)
        taste = economics.taste(values)
        if self.tastes.exposure is not None:
            shape, chosen, expected = self._habits(values, taste, users)
            # The fit matched sales with each habit at its mean. An item is bought once at most, so a habit's spread
            # about that mean lowers them, and this second-order term puts them back.
            trips = self.fitted.panel.user_trips[self.baskets.inputs.user_rows[users], None]
            saturation = (1 + np.exp(-values["log_checkout_shape"])) / 2 * expected / (shape + expected) / trips
            taste += habits.log_draw(shape, chosen, expected, rng) + saturation
        return values, taste

    def typical(self, users: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The tables at their centres, and the log of the posterior mean of these users' rates at usual prices."""
        guides = self.guides.of(user=users)
        values = guides.centre()
        variance = guides.product_variance("user_factors", "item_factors") + guides.tables["user_level"].scale ** 2
        taste = economics.taste(values) + variance / 2
        if self.tastes.exposure is not None:
            taste += habits.log_mean(*self._habits(values, taste, users))
        return values, taste

    def appeal(self, values: Any, taste: np.ndarray, users: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """By `[row, item]`, where `users` are rows of `taste`."""
        level, shelf = taste[users] + economics.season(values, periods), self.baskets.shelf[periods]
        return economics.appeal(level, economics.sensitivity(values)[users], economics.control_slopes(values), shelf)

    def _habits(self, values: Any, taste: np.ndarray, users: np.ndarray) -> tuple[np.ndarray, ...]:
        assert self.tastes.exposure is not None
        rows = self.baskets.inputs.user_rows[users]
        known = rows[:, None] >= 0
        expected = economics.rates(taste) * self.tastes.exposure[rows] * known
        return economics.habit_shape(values), self.fitted.by_user[rows].toarray() * known, expected


def next_utility(appeal: Any, links: Links, pull: Any, count: Any, horizon: Any) -> Any:
    """`economics.utility` of every item, where `appeal` is already `OUT` for those in the basket."""
    ahead, items = None, appeal.__array_namespace__().arange(appeal.shape[-1])
    if len(horizon):
        ahead = Ahead(
            appeal[..., horizon], pull[..., horizon], links.between(items, horizon), items[:, None] != horizon
        )
    return economics.utility(appeal, pull, count, ahead)
