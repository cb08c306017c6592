"""Micro moments: what a survey says about the buyers of some items."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structural.demand.consumers import Consumers
from structural.demand.market import OBSERVED, Market
from structural.errors import DataError, require_count
from structural.storable import storable

# For each moment: the agents' demographic, which items count, and what their buyers' demographic is multiplied by.
OF, AMONG, TIMES = (OBSERVED + name for name in ("micro_of", "micro_among", "micro_times"))


@storable
@dataclass(frozen=True)
class MicroMoment:
    """The mean of a demographic among buyers, pooled over markets: `MicroMoment("income", 4.2, 500, among="mushy")`.

    Args:
        demographic: A term of the agents' columns, such as `"income"` or `"I(age > 40)"`.
        value: Its mean in the survey.
        observations: How many surveyed buyers that is the mean of.
        among: A term that is 1 for the items whose buyers count, such as `"I(firm == 'A')"`; by default all items.
        times: A term of the item bought, for the mean of its product with the demographic.
        markets: The markets surveyed; by default all. They count in proportion to their buyers.
        survey: Moments with the same label come from the same respondents, so their errors are correlated.
    """

    demographic: str
    value: float
    observations: int
    _: KW_ONLY
    among: str = "1"
    times: str = "1"
    markets: Sequence[Any] | None = None
    survey: Any = None

    def __post_init__(self) -> None:
        require_count("observations", self.observations, 2)
        if not isinstance(self.value, Real) or not np.isfinite(float(self.value)):
            raise DataError(f"A MicroMoment's value is a finite number, not {self.value!r}.")

    def __str__(self) -> str:
        times, among = f" * {self.times}" * (self.times != "1"), f" of {self.among}" * (self.among != "1")
        return f"mean {self.demographic}{times} among buyers{among}"


def _parts(consumers: Consumers, market: Market, count: int) -> tuple[Array, Array, Array, Array]:
    of = jnp.stack([market.features[f"{OF}{index}"][:, 0] for index in range(count)])
    among, times = (
        jnp.stack([market.features[f"{name}{index}"][0] for index in range(count)]) for name in (AMONG, TIMES)
    )
    return market.size * consumers.probabilities * consumers.weights, of, among, times


def micro_totals(consumers: Consumers, market: Market, count: int) -> Array:
    """`[2, moment]`: one market's total of each demographic over the buyers, and the number of those buyers."""
    buyers, of, among, times = _parts(consumers, market, count)
    return jnp.stack([(((among * times) @ buyers) * of).sum(axis=1), among @ buyers.sum(axis=1)])


def micro_products(consumers: Consumers, market: Market, count: int) -> Array:
    """`[3, moment, moment]`: over the buyers who count for both moments, the totals of 1, of the first's value, and
    of the product of the two values."""
    buyers, of, among, times = _parts(consumers, market, count)
    valued = among * times
    return jnp.stack(
        [
            jnp.einsum("ji,aj,bj->ab", buyers, among, among),
            jnp.einsum("ji,aj,ai,bj->ab", buyers, valued, of, among),
            jnp.einsum("ji,aj,ai,bj,bi->ab", buyers, valued, of, valued, of),
        ]
    )


def micro_covariance(moments: Sequence[MicroMoment], products: np.ndarray) -> np.ndarray:
    """The sampling covariance of the survey's means if the model is true, from all the markets' `micro_products`."""
    both, first, second = products
    buyers = np.diag(both)
    means = np.diag(first) / buyers
    centred = second - first * means - first.T * means[:, None] + both * np.outer(means, means)
    scale = 1 / np.sqrt(buyers * [moment.observations for moment in moments])
    same_survey = np.array([[one.survey == other.survey for one in moments] for other in moments])
    return same_survey * centred * np.outer(scale, scale)
