"""What any shopping model can be asked about other trips: its probabilities, and how well they predicted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from structural.errors import DataError, warn
from structural.numerics.memory import require_memory
from structural.numerics.threads import progress_bar
from structural.shopping.data import ShoppingData
from structural.shopping.keys import positions
from structural.shopping.panel import Panel, tally
from structural.tables.frames import position

# The log of a mean over few draws is too low where the draws disagree, as they do about a rare purchase.
PURCHASE_DRAWS, TRIP_DRAWS = 256, 32
FLOOR = 1e-12


class Forecast(NamedTuple):
    """`probabilities(category, occasions, draws)[item, occasion]`: of buying each item on one trip of `panel`."""

    panel: Panel
    probabilities: Callable[[int, np.ndarray, int], np.ndarray]

    def everywhere(self, category: int, draws: int = TRIP_DRAWS) -> np.ndarray:
        return self.probabilities(category, np.arange(len(self.panel.occasion_user)), draws)

    def categories(self, description: str) -> Iterator[tuple[int, np.ndarray]]:
        """Each category with the positions of its purchases."""
        with progress_bar(description, len(self.panel.categories)) as bar:
            for at, purchases in enumerate(self.panel.purchases_by_category):
                yield at, purchases
                bar.update()

    def bought(self, category: int, purchases: np.ndarray) -> np.ndarray:
        """Counts by `[item, occasion]`."""
        panel, items = self.panel, self.panel.items_of(category)
        shape = (items.stop - items.start, len(panel.occasion_user))
        return tally(panel.purchase_item[purchases] - items.start, panel.purchase_occasion[purchases], shape)

    def item_scores(self) -> np.ndarray:
        """The log-probability of each purchase's item, given a purchase in its category."""
        panel, scores = self.panel, np.zeros(len(self.panel.purchase_item))
        for category, purchases in self.categories("Scoring purchases"):
            if purchases.size:
                chances = self.probabilities(category, panel.purchase_occasion[purchases], PURCHASE_DRAWS)
                own = chances[
                    panel.purchase_item[purchases] - panel.category_starts[category], np.arange(purchases.size)
                ]
                scores[purchases] = np.log(np.maximum(own / chances.sum(axis=0), FLOOR))
        return scores

    def category_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """By occasion: the log-probability of which categories were bought, and the number of decisions in it."""
        panel = self.panel
        scores, decisions = np.zeros((2, len(panel.occasion_user)))
        for category, purchases in self.categories("Scoring trips"):
            trips = panel.occasion_trips * panel.offered[panel.occasion_period, category]
            bought = np.bincount(panel.purchase_occasion[purchases], minlength=len(trips))
            scores += bernoulli(bought, trips, self.everywhere(category).sum(axis=0))
            decisions += trips
        return scores, decisions


class Forecaster(ABC):
    """A fit that predicts purchases."""

    data: ShoppingData

    @abstractmethod
    def forecast(self, data: ShoppingData, prices: np.ndarray | None = None, seed: int = 0) -> Forecast:
        """`prices[period, item]`, in the order of the forecast's own panel, replace those of `data`."""

    def score(self, held_out: ShoppingData, *, seed: int = 0) -> pd.Series:
        """Mean predictive log-likelihoods: `item`, per purchase given its category; `category`, per trip and category.

        Users and periods that the fit has not seen are predicted from the population.
        """
        forecast = self.forecast(held_out, seed=seed)
        if (positions(forecast.panel.users, self.data.panel.users) < 0).all():
            warn("No user of these trips was in the fit, so each is scored as a new user. Check the users' labels.")
        scores, decisions = forecast.category_scores()
        found = {"item": forecast.item_scores().mean(), "category": scores.sum() / decisions.sum()}
        return pd.Series(found, name="log_likelihood")

    def predict(
        self, data: ShoppingData | None = None, *, category: Any = None, given_purchase: bool = False, seed: int = 0
    ) -> pd.DataFrame:
        """The probability of buying each item: a row per trip of `data`, by default of the fitted data.

        Args:
            data: Trips by known or new users.
            category: One category or a list; by default all.
            given_purchase: Condition on a purchase in the item's category.
            seed: Decides the draws that are averaged over.
        """
        data = self.data if data is None else data
        forecast = self.forecast(data, seed=seed)
        panel = forecast.panel
        wanted = category_positions(panel.categories, category)
        labels = panel.items[np.isin(panel.category_of_item, wanted)]
        what = f"Predictions for {len(data.trips):,} trips x {len(labels):,} items"
        require_memory(2.5 * len(data.trips) * len(labels), what, "Name a category=, or pass fewer trips.")
        draws = int(np.clip(2**27 // (len(panel.occasion_user) * len(panel.items)), TRIP_DRAWS, PURCHASE_DRAWS))
        parts = [forecast.everywhere(at, draws) for at in wanted]
        if given_purchase:
            parts = [part / np.maximum(part.sum(axis=0), 1e-300) for part in parts]
        return pd.DataFrame(np.concatenate(parts).T[panel.trip_occasion], pd.Index(data.trips["trip"]), labels)


def bernoulli(bought: np.ndarray, trips: np.ndarray, chance: np.ndarray) -> np.ndarray:
    chance = np.clip(chance, FLOOR, 1 - 1e-7)
    return bought * np.log(chance) + (trips - bought) * np.log1p(-chance)


def category_positions(categories: pd.Index, wanted: Any) -> list[int]:
    if wanted is None:
        return list(range(len(categories)))
    if not len(labels := [wanted] if np.isscalar(wanted) else list(wanted)):
        raise DataError("category= is empty. Leave it out to get every category.")
    return sorted({position(label, categories, "category", "category=") for label in labels})


def thinned(panel: Panel, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `limit` occasions, spread evenly over the users and the trips, and the trips that each stands for."""
    trips = panel.occasion_trips
    if len(trips) <= limit:
        return np.arange(len(trips)), trips.astype(float)
    # An irrational jitter keeps the stride from locking on to the same periods of every user.
    points = (np.arange(limit) + (np.arange(limit) * 0.6180339887498949) % 1) * (trips.sum() / limit)
    occasions, repeats = np.unique(np.searchsorted(np.cumsum(trips), points, side="right"), return_counts=True)
    return occasions, repeats * (trips.sum() / limit)
