"""How items relate in one draw of the interactions: `[row, column]`, NaN where the two are one item."""

import numpy as np

from structural.shopping.baskets.economics import Links
from structural.shopping.baskets.tastes import Tastes

_CELLS = 2**22
_FACTORS = ("complement_factors", "substitute_factors")


def drawn_links(tastes: Tastes, rng: np.random.Generator) -> Links:
    return tastes.links({name: tastes.guides.draws(name, 1, rng)[0] for name in (*_FACTORS, "pairs")})


def complementarity(links: Links, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.where(rows[:, None] == columns, np.nan, links.between(rows, columns))


def paired(links: Links, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The complementarity of each first item with its own second."""
    own = ((links.partners[first] == second[:, None]) * links.strengths[first]).sum(axis=1)
    return own + (links.giving[first] * links.taking[second]).sum(axis=1)


def exchangeability(links: Links, rows: np.ndarray, columns: np.ndarray, popularity: np.ndarray) -> np.ndarray:
    """The symmetrised Kullback-Leibler divergence between what follows one item and what follows the other.

    Both distributions are over the other items, for a shopper with everyone's average rates.
    """
    everything, sides = np.arange(len(popularity)), []
    for own in (rows, columns):
        pull = np.nan_to_num(complementarity(links, own, everything))
        sides.append((pull, popularity * np.exp(pull) * (own[:, None] != everything)))

    def gain(pull: np.ndarray, rates: np.ndarray, other: np.ndarray, others: np.ndarray) -> np.ndarray:
        total = (rates * pull).sum(axis=1, keepdims=True) - rates @ other.T - (rates * pull)[:, others]
        return total / np.maximum(rates.sum(axis=1, keepdims=True) - rates[:, others], 1e-30)

    both = gain(*sides[0], sides[1][0], columns) + gain(*sides[1], sides[0][0], rows).T
    return np.where(rows[:, None] == columns, np.nan, np.maximum(both / 2, 0))


def strongest(tastes: Tastes, sign: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs whose complementarity times `sign` is highest, less two standard deviations."""
    links, tables = tastes.links(tastes.guides.centre()), tastes.guides.tables
    noise = tastes.links({name: tables[name].scale ** 2 for name in (*_FACTORS, "pairs")})
    squares, spreads, items = links.giving**2, noise.giving, np.arange(len(links.giving))
    variance = noise._replace(giving=np.hstack([squares + spreads, spreads]), taking=np.hstack([spreads, squares]))
    found = []
    for rows in np.array_split(items, -(-(len(items) ** 2) // _CELLS)):
        merit = sign * links.between(rows, items) - 2 * np.sqrt(variance.between(rows, items))
        merit = np.where(rows[:, None] < items, merit, -np.inf).ravel()
        best = np.argpartition(-merit, min(count, merit.size) - 1)[:count]
        found.append(np.stack([merit[best], rows[best // len(items)], best % len(items)]))
    merit, first, second = np.hstack(found)
    best = np.argsort(-merit, kind="stable")[: min(count, np.isfinite(merit).sum())]
    return first[best].astype(int), second[best].astype(int)
