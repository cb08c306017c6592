"""The rows of the summary of a fit to places."""

import numpy as np

from structural.inference.estimates import Estimates, Variable
from structural.inference.settings import Settings
from structural.shopping.columns import Columns
from structural.shopping.latent.guides import Guides

# One scale learned over many idle features would shrink the effect on appeal of the few that matter.
_APPEAL_PRIOR = 0.5


def loadings(
    guides: Guides, name: str, table: np.ndarray, spread: np.ndarray, features: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """A draw by `[..., feature, column]` from the loadings' exact posterior, given the `table[..., place, column]`.

    Features are correlated, which independent guides would miss.
    """
    if not noise.size:
        return noise
    prior = np.maximum(guides.scales[f"{name}_loadings"], _APPEAL_PRIOR * (name == "appeal"))
    sizes, turn = np.linalg.eigh(features.T @ features)
    precision = np.maximum(sizes, 0)[:, None] / spread**2 + 1 / prior**2
    return turn @ ((features @ turn).T @ table / spread**2 / precision + noise / np.sqrt(precision))


def estimates(guides: Guides, columns: Columns, features: np.ndarray, settings: Settings) -> Estimates:
    rng, count = np.random.default_rng([settings.seed, 3]), settings.chains * settings.kept
    means = {
        name: guides.mean_draws(name, count, rng) for name, axis in guides.axes.items() if axis in ("user", "place")
    }
    logs = guides.draws("log_sensitivity", count, rng)[:, 0, 0] + means["place_sensitivity"][:, 0]
    logs += np.hstack(
        [means["user_sensitivity"], means["user_distance_factors"] * means["place_distance_factors"]]
    ).sum(1)
    found = {Variable("sensitivity"): np.exp(logs)[:, None]}
    if columns.names:
        table, spread = (guides.draws(name, count, rng) for name in ("appeal", "sd[appeal]"))
        table -= table.mean(axis=1, keepdims=True)
        drawn = loadings(guides, "appeal", table, spread, features, rng.standard_normal((count, len(columns.names), 1)))
        found[Variable("appeal", (("feature", columns.names),))] = drawn[..., 0] @ _contrasts(columns).T
    draws = np.hstack(list(found.values()), dtype=float)
    return Estimates.from_draws(list(found), draws.reshape(settings.chains, settings.kept, -1))


def _contrasts(columns: Columns) -> np.ndarray:
    """In standardised features: one unit more of a number, or a category against the average place."""
    sources = np.array([columns.encoding.source(name) for name in columns.names])
    siblings = (sources[:, None] == sources) & (sources != np.array(columns.names))
    return (np.eye(len(sources)) - siblings * columns.centre) / columns.spread
