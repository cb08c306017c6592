"""The travel-time factorization as users write it, and its estimation."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import sparse

from structural.distributed.calls import collective
from structural.distributed.checkpoints import resumable
from structural.errors import DataError, listing, require_count, require_one_of
from structural.inference.rowwise import user_blocks
from structural.inference.settings import Settings
from structural.numerics.precision import in_float64
from structural.results.result import Finding
from structural.shopping.blocks import by_user
from structural.shopping.columns import Columns
from structural.shopping.factors import Table, sample_tables
from structural.shopping.latent.objective import Climb, priors_of
from structural.shopping.places import economics, objective, reports
from structural.shopping.places.data import PlaceData, Visits, require_place_data
from structural.shopping.places.economics import OF_PLACES, Travel
from structural.shopping.places.fits import PlacesFit
from structural.shopping.places.objective import Town, Users, VisitBound
from structural.shopping.starts import leading_factors
from structural.storable import storable

_BLOCK_CELLS, _TOLERANCE = 2**17, 3e-4
_PRIORS = {
    "log_sensitivity": dist.Normal(0.5, 1.0),
    "log_habit_shape": dist.Normal(1.0, 2.0),
    "sd[user_sensitivity]": dist.HalfNormal(0.5),
    "sd[appeal]": dist.LogNormal(-0.5, 1.0),
    "sd[place_factors]": dist.LogNormal(-1.5, 1.0),
    "sd[place_sensitivity]": dist.LogNormal(-1.5, 0.7),
    "sd[place_distance_factors]": dist.LogNormal(-2.5, 0.7),
    # Their real priors depend on the features, and are in `feature_density`.
    **dict.fromkeys(OF_PLACES, dist.Normal(0.0, 30.0)),
}


@storable
@dataclass(frozen=True)
class TravelTimeFactorization:
    """Which place a user visits, with factorized tastes and sensitivity to distance.

    This is the model of Athey, Blei, Donnelly, Ruiz and Schmidt. With no factors, `random_distance=False` and
    `habits=False` it is a plain logit.

    Args:
        factors: Latent factors of taste. Their scales are learned, so spare ones shrink away.
        distance_factors: Latent factors of the log of sensitivity to distance.
        features: Columns of `places`, on which the priors of a place's appeal, sensitivity and factors depend.
        random_distance: Give each user a sensitivity of their own.
        habits: Give each user a liking of their own for each place, beyond the factors.
        log_distance: Utility falls with the log of distance. Otherwise it falls with distance.
        priors: NumPyro distributions for `log_sensitivity`, `log_habit_shape`, or a scale such as `sd[appeal]`.
    """

    factors: int = 10
    distance_factors: int = 2
    _: KW_ONLY
    features: Sequence[str] = ()
    random_distance: bool = True
    habits: bool = True
    log_distance: bool = True
    priors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("factors", "distance_factors"):
            require_count(name, getattr(self, name), 0)
        for name in ("random_distance", "habits", "log_distance"):
            require_one_of(name, getattr(self, name), (True, False))
        features = (self.features,) if isinstance(self.features, str) else self.features
        object.__setattr__(self, "features", tuple(() if features is None else features))

    @collective()
    @resumable
    @in_float64
    def fit(
        self, data: PlaceData, method: str = "svi", *, priors: Mapping[str, Any] | None = None, **options: Any
    ) -> PlacesFit:
        """Estimate the model by stochastic variational inference.

        Args:
            data: The training visits.
            method: `"svi"`.
            priors: Added to the model's own `priors`.
            **options: `seed`, `progress` and the others of `Settings`. `max_steps` counts epochs.
        """
        require_one_of("method", method, ("svi",))
        model = self if priors is None else dataclasses.replace(self, priors={**(self.priors or {}), **priors})
        settings, visits = Settings.of(method, options), require_place_data(data, "fit()").arrays
        columns, travel, town, everyone, tables = model._bind(visits)
        members = user_blocks(np.bincount(visits.user), visits.distance.size / _BLOCK_CELLS)
        blocks = [Users(*(part[own] * (own >= 0)[:, None] for part in everyone)) for own in members]
        sizes = (("user", members.shape[1]), ("place", len(visits.places)), ("feature", len(columns.names)))
        bound, settled = VisitBound(tables, sizes, bool(model.habits)), [block.visits for block in blocks]
        climb = Climb(bound, members, blocks, settled, town, priors_of(tables, _PRIORS, model.priors))
        starts = _starts(everyone, town, {t.name: t.width for t in tables}, np.random.default_rng(settings.seed))
        guides, solution = climb.run(starts, _TOLERANCE * len(visits.user), settings, "Places")
        exposure = by_user(solution.settled, members) if model.habits else None
        findings = (solution.finding("SVI"), *_findings(visits))
        estimates = reports.estimates(guides, columns, town.features, settings)
        fit = PlacesFit(
            settings, estimates, None, {}, findings, model, data, columns, travel, guides, exposure, solution.trace
        )
        fit.warn_of_problems()
        return fit

    def numpyro_model(self, data: PlaceData) -> None:
        """The model as a NumPyro function. The visits, and the priors that depend on features, enter as factors."""
        with jax.ensure_compile_time_eval():
            _, _, town, users, tables = self._bind(require_place_data(data, "numpyro_model()").arrays)
        sizes = dict(zip(("user", "place", "feature"), (len(users.term), *town.features.shape), strict=True))
        used = [table for table in tables if sizes.get(table.axis, 1)]
        values = {table.name: jnp.zeros((0, table.width)) for table in tables}
        values |= sample_tables(used, sizes, priors_of(tables, _PRIORS, self.priors))
        rates = economics.choose(economics.utility(values, users.term), users.near)[0]
        if self.habits:
            shape = jnp.full(rates.shape, jnp.exp(values["log_habit_shape"][0, 0]))
            rates *= numpyro.sample("habit", dist.Gamma(shape, shape).to_event(2))
        numpyro.factor("features", objective.feature_density(values, town.features))
        numpyro.factor("visits", objective.log_likelihood(rates, users, town)[0])

    def _bind(self, visits: Visits) -> tuple[Columns, Travel, Town, Users, tuple[Table, ...]]:
        near, travelled = np.isfinite(visits.distance), visits.distance[visits.user, visits.place]
        spread = np.where(near, visits.distance, 0).max(axis=1) - visits.distance.min(axis=1)
        if not (spread.any() and travelled.any()):
            raise DataError("No user has places at different distances, so the data say nothing of travel.")
        columns = Columns.bind(visits.table, self.features, "features=")
        travel = Travel(bool(self.log_distance), float(travelled.mean(dtype=float)))
        travel = dataclasses.replace(travel, centre=float(travel.term(travelled).mean(dtype=float)))
        town = Town(visits.open.astype(np.float32), columns.standardised(visits.table).astype(np.float32))
        users = Users(
            travel.term(np.where(near, visits.distance, 0)), near, visits.counts().toarray(), visits.by_spell()
        )
        tastes = min(self.factors, min(near.shape) // 2)
        tables = [
            Table("user_factors", "user", tastes, "standard"),
            Table("user_distance_factors", "user", self.distance_factors, "standard"),
            Table("user_sensitivity", "user", int(self.random_distance)),
            Table("log_sensitivity", "all", 1, "own"),
            Table("log_habit_shape", "all", int(self.habits), "own"),
        ]
        for name, width in zip(OF_PLACES, (1, 1, tastes, self.distance_factors), strict=True):
            tables += [Table(name, "place", width, "own"), Table(f"sd[{name}]", "all", width, "own")]
            tables.append(Table(f"{name}_loadings", "feature", width, start=0.1, by_column=True))
        return columns, travel, town, users, tuple(tables)


def _starts(users: Users, town: Town, widths: dict[str, int], rng: np.random.Generator) -> dict[str, Any]:
    """Factors come from how visits differ from those of a logit with one sensitivity."""
    reach = np.exp(-1.5 * np.minimum(users.term, 30)) * users.near * (users.visits @ town.open)
    appeal, visits = np.ones(reach.shape[1]), users.visits.sum(axis=1, keepdims=True)
    for _ in range(5):
        expected = reach * appeal * visits / (reach @ appeal)[:, None]
        appeal *= (users.counts.sum(axis=0) + 1) / (expected.sum(axis=0) + 1)
    misses = sparse.csr_array(np.log((users.counts + 1) / (expected + 1)))
    nothing = (np.zeros((len(reach), 0)), np.zeros((0, len(appeal))))
    left, right = leading_factors(misses, nothing, widths["place_factors"], rng)
    starts = {"appeal": np.log(appeal)[:, None], "user_factors": 0.7 * left, "place_factors": 0.3 * right}
    starts["place_distance_factors"] = rng.normal(0, 0.05, (len(appeal), widths["place_distance_factors"]))
    scales = {f"sd[{name}]": np.log(start) for name, start in zip(OF_PLACES, (0.7, 0.2, 0.3, 0.1), strict=True)}
    return starts | scales | {"log_sensitivity": 0.4, "log_habit_shape": 1.0}


def _findings(visits: Visits) -> list[Finding]:
    unseen = np.bincount(visits.place, minlength=len(visits.places)) == 0
    message = (
        f"{unseen.sum():,} places ({listing(visits.places[unseen])}) were never visited, so features speak for them."
    )
    return [Finding(message)] * bool(unseen.any())
