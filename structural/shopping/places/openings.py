"""The visits that a new place would win, for each of some sites and kinds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from structural.demand.market import Market
from structural.errors import DataError, listing, suggestion, warn
from structural.numerics.memory import require_memory
from structural.results.table import Table
from structural.shopping.columns import Columns
from structural.shopping.latent.guides import each_draw
from structural.shopping.latent.labels import located, table_of_draws
from structural.shopping.places import economics
from structural.shopping.places.data import coordinates
from structural.shopping.places.economics import OF_PLACES
from structural.shopping.places.visitors import Visitors
from structural.tables.frames import as_frame, match

_CHUNK = 256


def shares(visitors: Visitors, sites: Any, kinds: Any, draws: int, seed: int) -> Table:
    """Best first. In each draw every candidate has the same unobserved quality, so their differences are precise."""
    (site_labels, like, where), (kind_labels, features) = _sites(visitors, sites), _kinds(visitors.fit.columns, kinds)
    require_memory(3.0 * draws * len(like) * len(kind_labels), "Draws for these candidates", "Name fewer of them.")
    for finding in visitors.extrapolations(features | where):
        warn(finding.message)
    site, kind = np.divmod(np.arange(len(like) * len(kind_labels)), len(kind_labels))
    demand, standing, markets = visitors.demand, visitors.market, []
    for part in np.array_split(np.arange(len(site)), -(-len(site) // _CHUNK)):
        own = {name: values[kind[part]] for name, values in features.items()}
        own |= {axis: values[site[part]] for axis, values in where.items()}
        markets.append(Market(part, np.ones(len(part)), features=own).replace(like=like[site[part]]))

    def won(_: int, rng: np.random.Generator) -> np.ndarray:
        parameters = visitors.draw(rng, extra=1)
        rivals, values = demand.travels(parameters, standing), dict(parameters.values)
        inclusive = economics.choose(rivals.utility, rivals.available)[1]
        for name in OF_PLACES:
            # Only differences in appeal mean anything, so a new place is centred on the others.
            fresh = values[name].mean(axis=0) + values[f"sd[{name}]"] * rng.standard_normal(values[name].shape[1], "f")
            values[name] = np.broadcast_to(fresh, values[name].shape)
        habit = np.broadcast_to(parameters.habits[:, -1:], (len(inclusive), _CHUNK))
        found = (demand.travels(parameters._replace(values=values, habits=habit), market) for market in markets)
        return np.concatenate(
            [parameters.weights @ (expit(new.utility - inclusive[:, None]) * new.available) for new in found]
        )

    found = np.array(each_draw(won, draws, seed, "Openings"))
    order = np.argsort(-found.mean(axis=0), kind="stable")
    index = pd.MultiIndex.from_arrays([site_labels[site[order]], kind_labels[kind[order]]], names=["site", "kind"])
    return table_of_draws("share", found[:, order, None], index)


def _sites(visitors: Visitors, sites: Any) -> tuple[pd.Index, np.ndarray, dict[str, np.ndarray]]:
    """Labels, the place at each site if there is one, and coordinates."""
    visits = visitors.visits
    if not (isinstance(sites, Mapping) or hasattr(sites, "columns")):
        like = np.arange(len(visits.places)) if sites is None else located(sites, visits.places, "place", "sites=")
        return visits.places[like], like, {axis: visitors.market.features[axis][0, like] for axis in visits.axes}
    if not visits.axes:
        raise DataError(
            "These data have a table of distances and no coordinates, so sites= takes labels of places. To try another "
            "site, list it in places with its distances and an 'opened' after the last period, and fit again."
        )
    table = _table(sites, "site")
    return (
        table.index,
        np.zeros(len(table), int),
        dict(zip(visits.axes, coordinates(table, visits.axes, "sites"), strict=True)),
    )


def _kinds(columns: Columns, kinds: Any) -> tuple[pd.Index, dict[str, np.ndarray]]:
    """Labels and features. A feature that is left out is at its mean."""
    known, levels = columns.encoding.columns, dict(columns.encoding.categorical)
    if kinds is None:
        return pd.Index(["average"]), dict(zip(columns.names, columns.centre[:, None], strict=True))
    if isinstance(kinds, str):
        if kinds not in levels:
            raise DataError(f"kinds={kinds!r} is no feature with categories. {suggestion(kinds, levels)}")
        kinds = {kinds: list(levels[kinds])}
    table = _table(kinds, "kind", keep=match("kind", known) is not None)
    if unknown := [name for name in table.columns if match(name, known) is None]:
        raise DataError(
            f"kinds= has {listing(unknown)}, which is no feature of the model. {suggestion(unknown[0], known)}"
        )
    if table.index.equals(pd.RangeIndex(len(table))):
        table.index = pd.Index([", ".join(map(str, row)) for row in table.itertuples(index=False)])
    absent = [name for name in known if match(name, table.columns) is None]
    values = columns.values(table.assign(**dict.fromkeys(absent, np.nan)))
    unsaid = np.isnan(values) | np.isin(columns.names, [f"{name} missing" for name in absent])
    return table.index, dict(zip(columns.names, np.where(unsaid, columns.centre, values).T, strict=True))


def _table(table: Any, label: str, *, keep: bool = False) -> pd.DataFrame:
    """Rows are labelled by the column `label`, unless that is a feature to `keep`, or else by the index."""
    if isinstance(table, Mapping):
        try:
            table = pd.DataFrame(
                dict(zip(table, np.broadcast_arrays(*map(np.atleast_1d, table.values())), strict=True))
            )
        except ValueError:
            raise DataError(
                f"The lists in {label}s= differ in length. Give each one value for every {label}."
            ) from None
    frame = as_frame(table).copy()
    frame = frame if keep or (at := match(label, frame.columns)) is None else frame.set_index(frame.columns[at])
    if not len(frame):
        raise DataError(f"{label}s= is empty.")
    return frame
