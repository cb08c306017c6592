"""The agents whose posterior has a closed form."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from structural.bandits import scaling
from structural.bandits.agent import Agent
from structural.bandits.bernoulli import BernoulliCore
from structural.bandits.core import OPENING, Core
from structural.bandits.linear import IndexCore, LinearCore, LogisticCore, UpperBoundCore
from structural.bandits.memory import ARM, CONTEXT, REWARD
from structural.bandits.reading import require_flag, require_number
from structural.errors import DataError, listing
from structural.numerics.memory import require_memory
from structural.results.estimate import critical_value
from structural.results.inference_data import coordinate
from structural.results.intervals import COLUMNS, tails
from structural.results.result import Finding
from structural.storable import storable

_DRAWS = (4, 1000)
_RECENT, _ENOUGH = 20_000, 100
_TINY_UNIT, _HUGE_SIZE = 0.1, 30
_DEFAULT_BONUS = 1.5


@dataclass(frozen=True, eq=False, repr=False)
class IndexAgent(Agent):
    """An agent with coefficients for each arm.

    Attributes:
        ridge: The prior precision of each coefficient; for a linear agent, relative to that of the noise. Left out,
            it is one on each feature's own scale, which is learned from the first 512 rewards.
        intercept: Whether to add a constant, which is hardly penalised, to the context. Left out, one is added. But the
            textbook `LinUCB` that `alpha` asks for has none, and a `ridge` of one.
    """

    _: KW_ONLY
    ridge: float | None = None
    intercept: bool | None = None

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per arm and feature: the posterior's `estimate`, `std_error`, `lower` and `upper`."""
        mean, roots = self._posterior()
        spread = np.linalg.norm(roots, axis=1)
        reach = critical_value(level) * spread
        columns = [part.ravel() for part in (mean, spread, mean - reach, mean + reach)]
        index = pd.MultiIndex.from_product([self.labels, self._terms], names=["arm", "feature"])
        return pd.DataFrame(
            dict(zip(COLUMNS, columns, strict=True)), index if self.layout.names else index.droplevel(1)
        )

    def covariance(self, arm: Any) -> pd.DataFrame:
        """The posterior covariance of one arm's coefficients."""
        root = self._posterior()[1][self.layout.arm(arm, "covariance")]
        return pd.DataFrame(root.T @ root, self._terms, self._terms)

    def predict(self, contexts: Any = 1, level: float = 0.95) -> pd.DataFrame:
        """A row per context and arm: the expected reward's `estimate`, `std_error`, `lower` and `upper`."""
        matrix, core = self._read(contexts, None)[0], self._index_core
        mean, spread = np.empty((2, len(matrix), len(self.labels)))
        for part in self._parts(len(matrix)):
            mean[part], spread[part] = core.index(self.state, matrix[part])
        reach = critical_value(level) * spread
        middle, lower, upper = (
            special.expit(end) if self.binary else end for end in (mean, mean - reach, mean + reach)
        )
        columns = middle, spread * middle * (1 - middle) if self.binary else spread, lower, upper
        return self._by_context_and_arm(columns, contexts)

    @property
    def _index_core(self) -> IndexCore:
        assert isinstance(self.core, IndexCore)
        return self.core

    @property
    def _is_textbook(self) -> bool:
        return False

    @property
    def _terms(self) -> list[str]:
        return ["intercept"] * self._index_core.intercept + list(self.layout.names)

    def _shared(self, alpha: Any, sizes: dict[str, Any]) -> dict[str, Any]:
        require_number("alpha", alpha, 0)
        if (ridge := 1.0 if self.ridge is None and self._is_textbook else self.ridge) is not None:
            require_number("ridge", ridge, 1e-12)
        intercept = not self._is_textbook if self.intercept is None else self.intercept
        require_flag("intercept", intercept)
        intercept = bool(intercept) or not sizes["features"]
        if intercept and "intercept" in self.layout.names:
            raise DataError("A feature is already named 'intercept'. Leave it out, or pass intercept=False.")
        what = f"An agent with {sizes['arms']:,} arms and {sizes['features']:,} features"
        require_memory(3 * sizes["arms"] * (sizes["features"] + 2) ** 2, what, "Use fewer features.")
        floor = 0.0 if self.floor is None and not alpha else self.floor
        return sizes | {"alpha": float(alpha), "ridge": ridge and float(ridge), "intercept": intercept, "floor": floor}

    def _posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """Each arm's mean, and a matrix `R` with `R'R` its covariance."""
        blocks = self.state["blocks"]
        return blocks[:, -1], blocks[:, :-1] * np.sqrt(self._index_core.dispersion(self.state))[:, None, None]

    def _groups(self) -> dict[str, xr.Dataset]:
        mean, roots = self._posterior()
        require_memory(3 * np.prod(_DRAWS) * mean.size, "The posterior's draws", "Use summary() and covariance().")
        noise = np.random.default_rng(self.seed).standard_normal((len(mean), np.prod(_DRAWS), mean.shape[1]))
        draws = (mean + (noise @ roots).swapaxes(0, 1)).reshape(*_DRAWS, *mean.shape)
        labels = {"arm": coordinate(self.labels), "feature": coordinate(self._terms)}
        return {"posterior": xr.Dataset({"coefficient": (("chain", "draw", "arm", "feature"), draws)}, labels)}

    def _findings(self) -> list[Finding]:
        rows = self.memory.rows[-_RECENT:]
        rows = rows[np.isfinite(rows[:, REWARD])]
        if len(rows) < _ENOUGH:
            return []
        contexts = rows[:, CONTEXT : CONTEXT + len(self.layout.names)]
        return self._check_scales(contexts) + ([] if self._index_core.intercept else self._check_level(contexts, rows))

    def _check_scales(self, contexts: np.ndarray) -> list[Finding]:
        """The prior holds back a feature of tiny range. A logit's prior also lets a huge one decide everything."""
        core, (origins, units) = self._index_core, self.state["scales"]
        units, spreads = units * (core.ridge or 1.0) ** 0.5, scaling.measured(contexts, True)[1]
        tiny = (spreads > 0) & (spreads < _TINY_UNIT * units) & ((contexts != 0).mean(axis=0) > 0.5)
        odd = tiny | self.binary & (np.abs(contexts - origins).mean(axis=0) > _HUGE_SIZE * units)
        if OPENING in self.state or not odd.any():
            return []
        names = listing(np.array(self.layout.names)[odd])
        remedy = "Standardise them." if core.ridge else "It has changed since the first rewards: start a new agent."
        return [Finding(f"The scale of {names} does not suit the prior, which slows learning. {remedy}", True)]

    def _check_level(self, contexts: np.ndarray, rows: np.ndarray) -> list[Finding]:
        """Without an intercept, residuals need not average zero."""
        arms = rows[:, ARM].astype(int)
        index = np.vecdot(contexts, self._posterior()[0][arms])
        residuals = rows[:, REWARD] - (special.expit(index) if self.binary else index)
        total, squares = (np.bincount(arms, part, len(self.labels)) for part in (residuals, residuals**2))
        if not (off := [self.labels[arm] for arm in np.flatnonzero(total**2 > 16 * squares)]):
            return []
        return [Finding(f"Predictions for the arms {listing(off)} are off on average. Use intercept=True.", True)]


@dataclass(frozen=True, eq=False, repr=False)
class LinearAgent(IndexAgent):
    """An agent with a ridge regression for each arm.

    Attributes:
        balanced: Whether each reward is weighted by `1 / max(clip, propensity)`.
        clip: The least propensity that a weight may use.
        noise: The standard deviation of a reward about its mean, if it is known.
    """

    _: KW_ONLY
    balanced: bool = False
    clip: float = 0.1
    noise: float | None = None

    def _shared(self, alpha: Any, sizes: dict[str, Any]) -> dict[str, Any]:
        require_flag("balanced", self.balanced)
        require_number("clip", self.clip, 1e-12, 1)
        if self.noise is not None:
            require_number("noise", self.noise, 0, above=True)
        return super()._shared(alpha, sizes) | {"clip": float(self.clip) if self.balanced else 1.0, "noise": self.noise}


@storable
@dataclass(frozen=True, eq=False, repr=False)
class LinTS(LinearAgent):
    """Linear Thompson sampling: each arm is played with the posterior probability that it is the best.

    The other arguments are those of `Agent`, `IndexAgent` and `LinearAgent`.

    Attributes:
        alpha: Multiplies the posterior's standard deviations. Zero is greedy, and has no floor unless one is given.
    """

    _: KW_ONLY
    alpha: float = 1.0

    def _core(self, **sizes: Any) -> Core:
        return LinearCore(**self._shared(self.alpha, sizes))

    @property
    def _needs_propensities(self) -> bool:
        return self.balanced


@storable
@dataclass(frozen=True, eq=False, repr=False)
class LinUCB(LinearAgent):
    """The arm with the highest upper confidence bound, after the arms without a reward have taken turns.

    Its propensities are one unless it has a `floor`, so balancing uses a multinomial logit's estimates of them. The
    other arguments are those of `Agent`, `IndexAgent` and `LinearAgent`.

    Attributes:
        alpha: The bound is `x'theta + alpha * sqrt(x' A^-1 x)`, so `alpha` is in the reward's units. Left out, the
            bound is 1.5 posterior standard deviations above the mean, whatever the units. Zero is greedy.
    """

    _: KW_ONLY
    alpha: float | None = None

    def _core(self, **sizes: Any) -> Core:
        shared = self._shared(_DEFAULT_BONUS if self.alpha is None else self.alpha, sizes)
        shared["floor"] = self.floor or 0.0
        return UpperBoundCore(**shared, follows_noise=self.alpha is None)

    @property
    def _is_textbook(self) -> bool:
        return self.alpha is not None


@storable
@dataclass(frozen=True, eq=False, repr=False)
class GaussianTS(LinTS):
    """Thompson sampling for amounts, without a context. Each arm's mean has a flat prior."""

    def _core(self, **sizes: Any) -> Core:
        _require_no_features(sizes, "LinTS")
        return super()._core(**sizes)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class LogisticTS(IndexAgent):
    """Thompson sampling for rewards of 0 or 1, with a logit for each arm.

    The other arguments are those of `Agent` and `IndexAgent`.

    Attributes:
        alpha: As for `LinTS`.
    """

    _: KW_ONLY
    alpha: float = 1.0
    binary: ClassVar[bool] = True

    def _core(self, **sizes: Any) -> Core:
        return LogisticCore(**self._shared(self.alpha, sizes))


@storable
@dataclass(frozen=True, eq=False, repr=False)
class BernoulliTS(Agent):
    """Thompson sampling for rewards of 0 or 1, without a context. The other arguments are those of `Agent`.

    Attributes:
        prior: The beta prior of every arm's rate, as successes and failures.
    """

    _: KW_ONLY
    prior: tuple[float, float] = (1.0, 1.0)
    binary: ClassVar[bool] = True

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per arm: its rate's posterior `estimate`, `std_error`, `lower` and `upper`."""
        successes, failures = self.state["shapes"].T
        mean = successes / (successes + failures)
        spread = np.sqrt(mean * (1 - mean) / (successes + failures + 1))
        columns = mean, spread, *(special.betaincinv(successes, failures, tail) for tail in tails(level))
        return pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)), pd.Index(self.labels, name="arm"))

    def _core(self, **sizes: Any) -> Core:
        _require_no_features(sizes, "LogisticTS")
        if np.shape(self.prior) != (2,):
            raise DataError(f"prior= takes two numbers, the prior successes and failures, not {self.prior!r}.")
        for shape in self.prior:
            require_number("prior", shape, 0.01, 1e12)
        return BernoulliCore(**sizes, floor=self.floor, prior=tuple(self.prior))

    def _groups(self) -> dict[str, xr.Dataset]:
        draws = np.random.default_rng(self.seed).beta(*self.state["shapes"].T, (*_DRAWS, len(self.labels)))
        return {"posterior": xr.Dataset({"rate": (("chain", "draw", "arm"), draws)}, {"arm": coordinate(self.labels)})}


def _require_no_features(sizes: dict[str, Any], other: str) -> None:
    if sizes["features"]:
        raise DataError(f"This agent uses no context. Leave out features=, or use {other}.")
