"""The cores that keep a normal posterior of each arm's coefficients."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.stats import kstwobign

from structural.bandits import chances, regression
from structural.bandits.arrays import Array, State, entry, larger, namespace, project, replaced, scalars, special
from structural.bandits.core import Core

# A logistic variable is a normal one times twice a Kolmogorov variable. So a logit is a mixture of probits, and the
# moments of a normal prior times its likelihood have a closed form.
_PROBIT_SPREADS = np.geomspace(0.7, 5.0, 12)
_PROBIT_SHARES = _PROBIT_SPREADS * kstwobign.pdf(_PROBIT_SPREADS / 2)
_PROBIT_SHARES /= _PROBIT_SHARES.sum()
_MOST_SURPRISE = 4.0
_DEFAULT_BONUS = 1.5
_TINY = 1e-300


@dataclass(frozen=True, kw_only=True)
class IndexCore(Core):
    """Thompson sampling on an index that is linear in the context. `blocks` has a regression for each arm."""

    alpha: float
    ridge: float
    intercept: bool
    intercept_precision: ClassVar[float]

    @abstractmethod
    def scale(self, state: State) -> Array:
        """What each arm's `R'R` is multiplied by, as a standard deviation, to give its posterior covariance."""

    def init(self, seed: int) -> State:
        precisions = np.array([self.intercept_precision] * self.intercept + [self.ridge] * self.features, float)
        return {"counts": np.zeros(self.arms), "blocks": np.tile(regression.prior_block(precisions), (self.arms, 1, 1))}

    def design(self, context: Array) -> Array:
        return regression.with_constant(context) if self.intercept else context

    def index(self, state: State, context: Array) -> tuple[Array, Array]:
        """Each arm's mean index, and its standard deviation before `scale`."""
        xp, projected = namespace(context), project(state["blocks"], self.design(context))
        whitened = projected[..., :-1]
        return projected[..., -1], xp.sqrt(xp.vecdot(whitened, whitened))

    def preferences(self, state: State, context: Array, available: Array | None, number: Array) -> Array:
        mean, spread = self.index(state, context)
        if not self.alpha:
            return chances.certain(chances.best(mean, available), self.arms)
        return chances.best_of_normals(mean, spread * (self.alpha * self.scale(state)), available)


@dataclass(frozen=True, kw_only=True)
class LinearCore(IndexCore):
    """Weighted ridge regression. A reward's weight is `1 / max(clip, propensity)`, so a `clip` of one is no balancing.

    `sums` holds, by arm, the weights, their squares, the penalised residual sum of squares, that sum with weights that
    average one, and one more than its degrees of freedom. `totals` holds the count, mean and centred sum of squares of
    all rewards, and the last two of `sums` over all arms.
    """

    clip: float
    noise: float | None
    intercept_precision: ClassVar[float] = 1e-10

    def init(self, seed: int) -> State:
        sums = np.tile([_TINY, _TINY, 0, 0, 1], (self.arms, 1))
        return super().init(seed) | {"sums": sums, "totals": np.array([0.0, 0, 0, 0, 1])}

    def update(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        xp, block, played = namespace(context), state["blocks"][arm], entry(state["counts"], arm) + 1
        weight = 1 / larger(propensity, self.clip) if self.clip < 1 else 1.0
        projected, variance = regression.read(block, self.design(context))
        error = reward - entry(projected, -1)
        step = error * weight / (1 + weight * variance)
        weights, square_weights, residuals, old_scaled, old_degrees = scalars(state["sums"][arm])
        weights, residuals = weights + weight, residuals + step * error
        scaled, degrees = residuals * played / weights, played + (not self.intercept)
        count, mean, squares, all_scaled, all_degrees = scalars(state["totals"])
        gap, count = reward - mean, count + 1
        moments = count, mean + gap / count, squares + gap * gap * (1 - 1 / count)
        sums = xp.array([weights, square_weights + weight * weight, residuals, scaled, degrees])
        return {
            **state,
            "counts": replaced(state["counts"], arm, played),
            "blocks": replaced(state["blocks"], arm, regression.absorbed(block, projected, variance, weight, step)),
            "sums": replaced(state["sums"], arm, sums),
            "totals": xp.array([*moments, all_scaled + scaled - old_scaled, all_degrees + degrees - old_degrees]),
        }

    def scale(self, state: State) -> Array:
        variance = self._noise_variance(state) if self.noise is None else np.full(self.arms, self.noise**2)
        if self.clip < 1:
            # Weights add no information: this is the sandwich covariance if they are unrelated to the context.
            variance = variance * (state["sums"][:, 1] / state["sums"][:, 0])
        return namespace(variance).sqrt(variance)

    def _noise_variance(self, state: State) -> Array:
        """Each arm's mean squared residual, with the spread of all rewards as one more residual.

        It is kept above the pooled figure. Else an arm whose first rewards were all zero would look certain.
        """
        sums, (count, mean, squares, scaled, degrees) = state["sums"], scalars(state["totals"])
        prior = squares / (count + (count == 0)) + mean * mean * ((squares == 0) if self.intercept else 1.0)
        prior = prior + (prior == 0)
        return namespace(sums).maximum((sums[:, 3] + prior) / sums[:, 4], (scaled + prior) / degrees)


@dataclass(frozen=True, kw_only=True)
class UpperBoundCore(LinearCore):
    """The arm with the highest bound. If balanced, `assignment` is a multinomial logit of the arms played."""

    follows_noise: bool

    def init(self, seed: int) -> State:
        assignment = {"assignment": regression.prior_block(np.ones(self.features + 1), self.arms)}
        return super().init(seed) | (assignment if self.clip < 1 else {})

    def preferences(self, state: State, context: Array, available: Array | None, number: Array) -> Array:
        return chances.certain(self._highest(state, context, available, number), self.arms)

    def choose(
        self, state: State, context: Array, available: Array | None, number: Array, uniform: Array
    ) -> tuple[Array, Array]:
        if self.floor:
            return super().choose(state, context, available, number, uniform)
        arm = self._highest(state, context, available, number)
        return arm, chances.certain(arm, self.arms)

    def _highest(self, state: State, context: Array, available: Array | None, number: Array) -> Array:
        xp, (mean, spread) = namespace(context), self.index(state, context)
        bound = mean + spread * (_DEFAULT_BONUS * self.scale(state) if self.follows_noise else self.alpha)
        if xp is not np or 0 in state["counts"].tolist():
            opening = (xp.asarray(number % self.arms)[..., None] == xp.arange(self.arms)) & (state["counts"] == 0)
            bound = xp.where(opening, np.inf, bound)
        return chances.best(bound, available)

    def update(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        if self.clip < 1:
            assignment, propensity = regression.learn_assignment(state["assignment"], context, arm)
            state = state | {"assignment": assignment}
        return super().update(state, context, arm, reward, propensity)


@dataclass(frozen=True, kw_only=True)
class LogisticCore(IndexCore):
    """A logit for each arm. After each reward the posterior is replaced by the normal with its mean and variance."""

    intercept_precision: ClassVar[float] = 0.1

    def scale(self, state: State) -> Array:
        return np.ones(self.arms)

    def update(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        block = state["blocks"][arm]
        xp, sign = namespace(block), 2 * reward - 1
        projected, variance = regression.read(block, self.design(context))
        sharpness = (_PROBIT_SPREADS**2 + variance) ** -0.5
        scores = sharpness * xp.maximum(sign * projected[-1], -_MOST_SURPRISE / sharpness[-1])
        densities = _PROBIT_SHARES * sharpness * xp.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi)
        chance = _PROBIT_SHARES @ special(block).ndtr(scores)
        slope = densities.sum() / chance
        curvature = xp.maximum(slope**2 + densities @ (sharpness * scores) / chance, 0.0)
        weight = curvature / (1 - variance * curvature)
        block = regression.absorbed(block, projected, variance, weight, sign * slope)
        counts = replaced(state["counts"], arm, state["counts"][arm] + 1)
        return {"counts": counts, "blocks": replaced(state["blocks"], arm, block)}
