"""The cores that keep a normal posterior of each arm's coefficients."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.stats import kstwobign

from structural.bandits import chances, regression, scaling
from structural.bandits.arrays import (
    Array,
    State,
    entry,
    larger,
    leading_squares,
    namespace,
    part,
    project,
    replaced,
    scalars,
    special,
    with_outer,
)
from structural.bandits.core import OPENING, Core, Observations, fixed_part

# A logistic variable is a normal one times twice a Kolmogorov variable. So a logit is a mixture of probits, and the
# moments of a normal prior times its likelihood have a closed form.
_PROBIT_SPREADS = np.geomspace(0.7, 5.0, 12)
_PROBIT_SHARES = _PROBIT_SPREADS * kstwobign.pdf(_PROBIT_SPREADS / 2)
_PROBIT_SHARES /= _PROBIT_SHARES.sum()
_MOST_SURPRISE = 4.0
_TINY = 1e-300


@dataclass(frozen=True, kw_only=True)
class IndexCore(Core):
    """Thompson sampling on an index that is linear in the context. `blocks` has a regression for each arm.

    A `ridge` of None is one on the features' own `scales`.
    """

    alpha: float
    ridge: float | None
    intercept: bool
    intercept_precision: ClassVar[float]

    @abstractmethod
    def dispersion(self, state: State) -> Array:
        """What each arm's `R'R` is multiplied by to give its posterior covariance."""

    def init(self, seed: int) -> State:
        state = self._prior(scaling.standard(self.features))
        return state | ({OPENING: np.empty((0, self.features + 3))} if self.ridge is None and self.features else {})

    def design(self, context: Array) -> Array:
        return regression.with_constant(context) if self.intercept else context

    def index(self, state: State, context: Array, multiple: float = 1.0, scaled: bool = True) -> tuple[Array, Array]:
        """Each arm's mean index, and a `multiple` of its standard deviation: unless `scaled`, with noise of one."""
        projected = project(state["blocks"], self.design(context))
        variance = leading_squares(projected, multiple * multiple)
        return projected[..., -1], namespace(context).sqrt(variance * self.dispersion(state) if scaled else variance)

    def preferences(self, state: State, context: Array, available: Array | None, number: Array) -> Array:
        mean, spread = self.index(state, context, self.alpha)
        if not self.alpha:
            return chances.certain(chances.best(mean, available), self.arms)
        return chances.best_of_normals(mean, spread, available)

    @property
    def can_sample(self) -> bool:
        return self.alpha > 0

    def sample(self, state: State, context: Array, uniform: Array, normals: Array) -> Array:
        xp, (mean, spread) = namespace(context), self.index(state, context, self.alpha)
        best = chances.best(mean + chances.resolvable(mean, spread) * normals, None)
        slot = uniform / (self.least_chance(state, self.arms) + _TINY)
        return xp.where(slot < self.arms, slot, best).astype(int)

    def until_revision(self, state: State, contexts: np.ndarray) -> int | None:
        return next((count - len(state[OPENING]) for count in self._revisions(state, contexts)), None)

    def reviewed(self, state: State, rows: Observations) -> State:
        if OPENING not in state:
            return state
        earlier, last = state[OPENING], scaling.REVIEWS[-1]
        if revisions := self._revisions(state, rows.context):
            again = Observations(earlier[:, :-3], earlier[:, -3].astype(int), earlier[:, -2], earlier[:, -1])
            state = self._updated(self._updated(self._prior(revisions[max(revisions)]), again), rows)
        if len(earlier) + len(rows.arm) >= last:
            return fixed_part(state)
        return state | {OPENING: np.concatenate([earlier, np.concatenate([rows.context, np.array(rows[1:]).T], 1)])}

    def _revisions(self, state: State, coming: np.ndarray) -> dict[int, np.ndarray]:
        if OPENING not in state or not scaling.is_due(known := len(state[OPENING]), len(coming)):
            return {}
        contexts = np.vstack([state[OPENING][:, :-3], coming[: scaling.REVIEWS[-1]]])
        return scaling.revisions(np.asarray(state["scales"]), contexts, known, self.intercept)

    def _prior(self, scales: np.ndarray) -> State:
        precisions = np.append([self.intercept_precision] * self.intercept, (self.ridge or 1.0) * scales[1] ** 2)
        block = regression.prior_block(precisions, 1, scales[0] if self.intercept else None)
        return {"counts": np.zeros(self.arms), "blocks": np.tile(block, (self.arms, 1, 1)), "scales": scales}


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

    @property
    def can_sample(self) -> bool:
        return self.alpha > 0 and self.clip == 1

    def _prior(self, scales: np.ndarray) -> State:
        sums = np.tile([_TINY, _TINY, 0, 0, 1], (self.arms, 1))
        return super()._prior(scales) | {"sums": sums, "totals": (0.0, 0.0, 0.0, 0.0, 1.0)}

    def absorb(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        block, played = part(state["blocks"], arm), entry(state["counts"], arm) + 1.0
        weight = 1.0 / larger(propensity, self.clip) if self.clip < 1.0 else 1.0
        projected, whitened, variance = regression.read(block, self.design(context))
        error = reward - entry(projected, len(projected) - 1)
        step = error * weight / (1.0 + weight * variance)
        weights, square_weights, residuals, old_scaled, old_degrees = scalars(part(state["sums"], arm))
        weights, residuals = weights + weight, residuals + step * error
        scaled, degrees = residuals * played / weights, played if self.intercept else played + 1.0
        count, mean, squares, all_scaled, all_degrees = state["totals"]
        gap, count = reward - mean, count + 1.0
        moments = count, mean + gap / count, squares + gap * gap * (1.0 - 1.0 / count)
        left, right = regression.change(block, whitened, variance, weight, step)
        sums = weights, square_weights + weight * weight, residuals, scaled, degrees
        return {
            **state,
            "counts": replaced(state["counts"], arm, played),
            "blocks": with_outer(state["blocks"], arm, block, left, right),
            "sums": replaced(state["sums"], arm, sums),
            "totals": (*moments, all_scaled + scaled - old_scaled, all_degrees + degrees - old_degrees),
        }

    def dispersion(self, state: State) -> Array:
        """Each arm's mean squared residual, with the spread of all rewards as one more residual.

        It is kept above the pooled figure. Else an arm whose first rewards were all zero would look certain.
        """
        sums, (count, mean, squares, scaled, degrees) = state["sums"], state["totals"]
        if self.noise is None:
            prior = squares / (count + _TINY) + mean * mean * ((squares == 0.0) if self.intercept else 1.0)
            prior = prior + (prior == 0.0)
            variance = namespace(sums).maximum((sums[:, 3] + prior) / sums[:, 4], (scaled + prior) / degrees)
        else:
            variance = np.full(self.arms, self.noise**2)
        # Weights add no information: this is the sandwich covariance if they are unrelated to the context.
        return variance * (sums[:, 1] / sums[:, 0]) if self.clip < 1.0 else variance


@dataclass(frozen=True, kw_only=True)
class UpperBoundCore(LinearCore):
    """The arm with the highest bound. If balanced, `assignment` is a multinomial logit of the arms played."""

    follows_noise: bool

    @property
    def can_sample(self) -> bool:
        return False

    def _prior(self, scales: np.ndarray) -> State:
        assignment = {"assignment": regression.prior_block(np.append(1.0, scales[1] ** 2), self.arms, scales[0])}
        return super()._prior(scales) | (assignment if self.clip < 1 else {})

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
        mean, bonus = self.index(state, context, self.alpha, self.follows_noise)
        xp, bound = namespace(context), mean + bonus
        if xp is not np or 0.0 in state["counts"].tolist():
            opening = (xp.asarray(number % self.arms)[..., None] == xp.arange(self.arms)) & (state["counts"] == 0)
            bound = xp.where(opening, np.inf, bound)
        return chances.best(bound, available)

    def absorb(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        if self.clip < 1.0:
            assignment, propensity = regression.learn_assignment(state["assignment"], context, arm)
            state = state | {"assignment": assignment}
        return super().absorb(state, context, arm, reward, propensity)


@dataclass(frozen=True, kw_only=True)
class LogisticCore(IndexCore):
    """A logit for each arm. After each reward the posterior is replaced by the normal with its mean and variance."""

    intercept_precision: ClassVar[float] = 0.1
    order_matters: ClassVar[bool] = True

    def dispersion(self, state: State) -> Array:
        return np.ones(self.arms)

    def absorb(self, state: State, context: Array, arm: Array, reward: Array, propensity: Array) -> State:
        block = part(state["blocks"], arm)
        xp, sign = namespace(block), 2 * reward - 1
        projected, whitened, variance = regression.read(block, self.design(context))
        sharpness = (_PROBIT_SPREADS**2 + variance) ** -0.5
        scores = sharpness * xp.maximum(sign * projected[-1], -_MOST_SURPRISE / sharpness[-1])
        densities = _PROBIT_SHARES * sharpness * xp.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi)
        chance = _PROBIT_SHARES @ special(block).ndtr(scores)
        slope = densities.sum() / chance
        curvature = xp.maximum(slope**2 + densities @ (sharpness * scores) / chance, 0.0)
        weight = curvature / (1 - variance * curvature)
        left, right = regression.change(block, whitened, variance, weight, sign * slope)
        blocks = with_outer(state["blocks"], arm, block, left, right)
        return state | {"counts": replaced(state["counts"], arm, entry(state["counts"], arm) + 1), "blocks": blocks}
