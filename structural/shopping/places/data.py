"""Visits, places and the distances between users and places."""

import copy
import dataclasses
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from structural.errors import DataError, listing, require_count
from structural.numerics.memory import require_memory
from structural.shopping.keys import coded, counted, hashed, positions, refuse_repeats, table_with
from structural.shopping.places import economics
from structural.storable import storable
from structural.tables.frames import match
from structural.tables.values import as_numbers, row_locator

_COLUMNS = {
    "visits": ("user", "place"),
    "places": ("place",),
    "users": ("user",),
    "distances": ("user", "place", "distance"),
}
# Two tables that are numbered from zero and sorted alike can agree in this part of their rows.
_BY_CHANCE = 0.5


class Visits(NamedTuple):
    """The tables as arrays. A spell is a run of periods in which the same places are open.

    Attributes:
        table: The table of places, in the order of `places`.
        user, place, spell: Of each row of visits.
        open: By `[spell, place]`, in order of time.
        distance: By `[user, place]`; infinite where the place is beyond the user's reach.
        axes, homes: The names of the coordinates and the users' own, if the distances come from those.
    """

    users: pd.Index
    places: pd.Index
    table: pd.DataFrame
    user: np.ndarray
    place: np.ndarray
    spell: np.ndarray
    open: np.ndarray
    distance: np.ndarray
    axes: tuple[str, ...]
    homes: np.ndarray

    def counts(self) -> sparse.csr_array:
        """Visits by `[user, place]`."""
        return sparse.csr_array((np.ones(len(self.user), np.float32), (self.user, self.place)), self.distance.shape)

    def by_spell(self) -> np.ndarray:
        """Visits by `[user, spell]`."""
        shape = (len(self.users), len(self.open))
        return sparse.csr_array((np.ones(len(self.user), np.float32), (self.user, self.spell)), shape).toarray()


@storable
@dataclass(frozen=True, eq=False, repr=False)
class PlaceData:
    """Users' visits to places, from pandas or polars tables with rows in any order.

    Distances come from `distances`, or else from coordinates in both `users` and `places`: `x` and `y`, or `latitude`
    and `longitude`, which give kilometres.

    Args:
        visits: A row per visit: `user`, `place`, and `period` if places open or close.
        places: `place`, any features and coordinates. Optionally `opened`, its first period, and `closed`, the first
            period after its last; blank if it was open from the start or to the end.
        users: `user`, and the coordinates that they set out from.
        distances: `user`, `place`, `distance`, in any unit of length or time. Every pair needs one; infinity puts the
            place beyond the user's reach.
        reach: Places further away than this are beyond a user's reach, and so are pairs that `distances` leaves out.
    """

    visits: Any
    places: Any
    users: Any = None
    distances: Any = None
    _: KW_ONLY
    reach: float | None = None

    def __post_init__(self) -> None:
        for name, columns in _COLUMNS.items():
            if name in ("visits", "places") or getattr(self, name) is not None:
                object.__setattr__(self, name, table_with(getattr(self, name), name, columns))
        if self.reach is not None and not (isinstance(self.reach, Real) and float(self.reach) > 0):
            raise DataError(f"reach= is a positive distance, not {self.reach!r}.")
        # Bad tables are refused now, not when they are first used.
        self.arrays  # noqa: B018

    @cached_property
    def arrays(self) -> Visits:
        """The data as arrays."""
        codes, places = coded(self.places, "place", "places")
        refuse_repeats(codes, self.places, ["place"], "places", "Give each place one row.")
        table, (user, users) = self.places.iloc[np.argsort(codes)], coded(self.visits, "user", "visits")
        if (stray := (place := _rows(self.visits, "place", "visits", places)) < 0).any():
            raise DataError(f"In visits, {counted(stray, self.visits, ['place'])} are to no row of places. Add those.")
        what = f"The distances from {len(users):,} users to {len(places):,} places"
        require_memory(6.0 * len(users) * len(places), what, "Take one region at a time.")
        axes, homes, distance = self._distances(users, places, table)
        distance = np.where(distance > (self.reach or np.inf), np.inf, distance).astype(np.float32)
        if (far := np.isinf(distance[user, place])).any():
            raise DataError(
                f"In visits, {counted(far, self.visits, ['user', 'place'])} are to a place beyond the user's reach. "
                "Give these pairs a distance, raise reach=, or drop the visits."
            )
        spell, is_open = _spells(self.visits, table)
        if (shut := ~is_open[spell, place]).any():
            raise DataError(
                f"In visits, {counted(shut, self.visits, ['place', 'period'])} are to a place that was not open then. "
                "'opened' is its first period, and 'closed' the first period after its last."
            )
        return Visits(users, places, table, user, place, spell, is_open, distance, axes, homes)

    def select(self, visits: Any) -> "PlaceData":
        """The data of some visits, given as True or False for each row of `visits`."""
        kept = np.asarray(visits)
        if kept.dtype != bool or kept.shape != (len(self.visits),):
            raise DataError(f"select() takes True or False for each of the {len(self.visits):,} rows of visits.")
        return dataclasses.replace(copy.copy(self), visits=self.visits[kept])

    def split(self, held_out: float = 0.2, seed: int = 0) -> tuple["PlaceData", "PlaceData"]:
        """Training and held-out visits, at random."""
        require_count("seed", seed, 0)
        keys = pd.DataFrame({name: getattr(self.arrays, name) for name in ("user", "place", "spell")})
        chance = hashed(seed, len(keys), *keys.to_numpy().T, keys.groupby(list(keys)).cumcount().to_numpy())
        if not isinstance(held_out, float) or (part := chance < held_out).all() or not part.any():
            raise DataError(f"held_out={held_out!r} leaves one part of these {len(keys):,} visits empty.")
        return self.select(~part), self.select(part)

    def shared_with(self, other: "PlaceData") -> int:
        """How many of these visits are rows of `other` too, or zero if repeat visits could explain them.

        Visits have no labels, and people return to places. So unless all match, the index must match too.
        """
        columns = [name for name in self.visits.columns if name in other.visits.columns]

        def matched(index: bool) -> int:
            own, others = (
                pd.util.hash_pandas_object(data.visits[columns].astype(str), index=index).value_counts()
                for data in (self, other)
            )
            return int(np.minimum(own, others.reindex(own.index, fill_value=0)).sum())

        if (alike := matched(False)) == max(len(self.visits), len(other.visits)):
            return alike
        return same if (same := matched(True)) > _BY_CHANCE * min(len(self.visits), len(other.visits)) else 0

    def _distances(self, users: pd.Index, places: pd.Index, table: pd.DataFrame) -> tuple[Any, np.ndarray, np.ndarray]:
        if self.distances is not None:
            return (), np.zeros((0, len(users))), self._listed(users, places)
        for axes in (economics.PLANE, economics.GLOBE) if self.users is not None else ():
            if all(match(axis, own.columns) is not None for axis in axes for own in (self.users, table)):
                codes, listed = coded(self.users, "user", "users")
                refuse_repeats(codes, self.users, ["user"], "users", "Give each user one row.")
                if ((rows := positions(users, listed)) < 0).any():
                    raise DataError(f"The users {listing(users[rows < 0])} of visits have no row in users. Add them.")
                homes = coordinates(self.users.iloc[np.argsort(codes)[rows]], axes, "users")
                return axes, homes, economics.distances(homes, coordinates(table, axes, "places"), axes)
        raise DataError(
            "Distances are needed: pass distances=, or give both users= and places= the columns 'x' and 'y', or "
            "'latitude' and 'longitude'."
        )

    def _listed(self, users: pd.Index, places: pd.Index) -> np.ndarray:
        table = self.distances
        values = as_numbers(table["distance"], row_locator(table.index))
        if (bad := ~(values >= 0)).any():
            raise DataError(
                f"In distances, {counted(bad, table, ['user', 'place'])} are missing or negative. Correct them, or "
                "make them infinite if the place is beyond the user's reach."
            )
        user, place = _rows(table, "user", "distances", users), _rows(table, "place", "distances", places)
        used = (user >= 0) & (place >= 0)
        cells = user[used].astype(np.int64) * len(places) + place[used]
        refuse_repeats(cells, table[used], ["user", "place"], "distances", "Keep one distance for each pair.")
        grid = np.full((len(users), len(places)), np.nan if self.reach is None else np.inf)
        grid.flat[cells] = values[used]
        if (gaps := np.argwhere(np.isnan(grid))).size:
            pairs = listing([(users[row], places[column]) for row, column in gaps[:4]], 3)
            raise DataError(
                f"distances has no row for {len(gaps):,} of {grid.size:,} pairs (user, place = {pairs}). Add them, or "
                "pass reach= if the table lists only the places within that distance of each user."
            )
        return grid

    def __repr__(self) -> str:
        users, places = self.arrays.distance.shape
        return f"PlaceData: {len(self.visits):,} visits by {users:,} users to {places:,} places"


def require_place_data(data: Any, asker: str) -> PlaceData:
    if not isinstance(data, PlaceData):
        raise DataError(f"{asker} takes PlaceData, not {type(data).__name__}. Build it from your tables first.")
    return data


def coordinates(table: pd.DataFrame, axes: tuple[str, ...], name: str) -> np.ndarray:
    """`[axis, row]`."""
    table = table_with(table, name, axes)
    values = np.stack([as_numbers(table[axis], row_locator(table.index)) for axis in axes])
    limits = np.array([[90], [360]]) if axes == economics.GLOBE else np.inf
    if (bad := ~(np.isfinite(values) & (abs(values) <= limits)).all(axis=0)).any():
        raise DataError(
            f"In {name}, {counted(bad, table, list(axes))} have a missing or impossible coordinate. Correct it."
        )
    return values


def _rows(frame: pd.DataFrame, column: str, table: str, known: pd.Index) -> np.ndarray:
    codes, labels = coded(frame, column, table)
    return positions(labels, known)[codes]


def _spells(visits: pd.DataFrame, places: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    limits = {
        name: places.iloc[:, at] for name in ("opened", "closed") if (at := match(name, places.columns)) is not None
    }
    limits = {name: column for name, column in limits.items() if column.notna().any()}
    if not limits:
        return np.zeros(len(visits), int), np.ones((1, len(places)), bool)
    # One coding for all the columns puts them in one order of time.
    columns = [table_with(visits, "visits", ("period",))["period"], *(column.dropna() for column in limits.values())]
    if len({pd.api.types.is_numeric_dtype(column.infer_objects()) for column in columns}) > 1:
        raise DataError("'opened' and 'closed' of places must be periods of the same kind as those of visits.")
    codes = coded(pd.concat(columns, ignore_index=True).to_frame("period"), "period", "visits and places")[0]
    period, *dated = np.split(codes, np.cumsum([len(column) for column in columns])[:-1])
    (periods, period), is_open = np.unique(period, return_inverse=True), True
    for (name, column), own in zip(limits.items(), dated, strict=True):
        limit = np.full(len(places), -1.0 if name == "opened" else np.inf)
        limit[column.notna().to_numpy()] = own
        is_open = is_open & ((periods[:, None] >= limit) == (name == "opened"))
    changes = np.append(True, np.diff(is_open, axis=0).any(axis=1))
    return (np.cumsum(changes) - 1)[period], np.asarray(is_open)[changes]
