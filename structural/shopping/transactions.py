"""From till lines to the shopping tables. No held-out line informs a price, the item list or availability."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from structural.errors import DataError, require_count, warn
from structural.shopping.keys import coded, counted, hashed, positions, refuse_repeats, table_with
from structural.tables.frames import as_frame, column_name, match
from structural.tables.values import as_numbers, row_locator

PARTS = np.array(["train", "validation", "test"])
NO_CATEGORIES = "No categories were given, so each item is in one of its own."
# Goods sold by weight ring up as one unit at any value, so few of their buyers agree on a price.
_SAME_PRICE, _MIN_AGREEMENT, _MIN_LINES_TO_JUDGE = 0.02, 0.55, 3
_NEARBY, _EDGE = 9, 5


class Roles(NamedTuple):
    user: str
    trip: str | Sequence[str]
    period: str
    item: str
    category: str | None
    price: str | None
    spend: str | None
    quantity: str | None
    regular_price: str | None


def split_of(user: np.ndarray, period: np.ndarray, held_out: Any, seed: int) -> np.ndarray:
    """0 for training, 1 for validation and 2 for testing, the same for all of a user's trips in a period."""
    require_count("seed", seed, 0)
    fractions = np.array(held_out if isinstance(held_out, tuple | list) else (0.0, held_out))
    if (
        fractions.shape != (2,)
        or fractions.dtype.kind not in "iuf"
        or not (fractions.min() >= 0 and fractions.sum() < 1)
    ):
        raise DataError(f"held_out= takes fractions that leave something to train on, not {held_out!r}.")
    return np.searchsorted([1 - fractions.sum(), 1 - fractions[1]], hashed(seed, user, period), side="right")


def build_tables(
    lines: Any, roles: Roles, items: Any, users: Any, controls: Any, held_out: Any, limits: Mapping[str, Any], seed: int
) -> tuple[dict[str, Any], tuple[str, ...]]:
    for name, value in limits.items():
        if value is not None:
            require_count(name, value, 0 if name == "max_gap" else 1)
    frame, notes = as_frame(lines), [NO_CATEGORIES] * (roles.category is None)
    rows, labels = _coded_lines(frame, roles)
    if (void := ~(rows["price"] > 0).to_numpy()).any():
        notes.append(f"{void.sum():,} of {void.size:,} lines have no positive price and quantity, and were dropped.")
        if void.all():
            raise DataError("No line has a positive price and quantity. Check the columns named by price= or spend=.")
    rows = rows[~void]
    catalogue = _catalogue(frame, roles, items, labels["item"])
    trips = _trips(rows, frame, labels, held_out, limits["min_trips"], seed)
    rows = rows.assign(part=trips["part"].reindex(rows["trip"]).to_numpy())
    source = rows[~(rows["part"] > 0)]
    seen = _modal_prices(source, "price")
    kept = _chosen_items(source, seen, catalogue["category"], len(labels["period"]), limits, notes)
    prices = _price_table(source[source["item"].isin(kept)], seen, kept, len(labels["period"]))
    bought = rows[rows["part"].notna() & rows["item"].isin(kept)].drop_duplicates(["trip", "item"])
    priced = pd.MultiIndex.from_frame(bought[["item", "period"]]).isin(prices.index)
    if not priced.all():
        notes.append(
            f"{(~priced).sum():,} held-out purchases fall outside their item's training sales, and were dropped."
        )
    trips = trips[trips["period"].isin(prices.index.get_level_values("period"))]
    prices = prices.reset_index()
    if controls is not None:
        prices = _with_controls(prices, controls, roles, labels, notes)

    def named(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(**{key: labels[key][table[key].to_numpy()] for key in labels if key in table}).reset_index(
            drop=True
        )

    tables = {
        "trips": named(trips.assign(split=PARTS[trips["part"]]).drop(columns="part").reset_index()),
        "purchases": named(bought.loc[priced, ["trip", "item"]]),
        "prices": named(prices),
        "items": named(catalogue.loc[kept].rename_axis("item").reset_index()),
        "users": None if users is None else _keyed(users, "users", {roles.user: "user"}),
    }
    return tables, tuple(notes)


def _keyed(table: Any, name: str, keys: Mapping[str, str]) -> pd.DataFrame:
    """A side table, whose keys may be named as in the lines or as in `ShoppingData`."""
    frame = as_frame(table)
    present = {
        frame.columns[at]: role for column, role in keys.items() if (at := match(column, frame.columns)) is not None
    }
    return table_with(frame.rename(columns=present), name, list(keys.values()))


def _coded_lines(frame: pd.DataFrame, roles: Roles) -> tuple[pd.DataFrame, dict[str, pd.Index]]:
    def numbers(name: str, asker: str) -> np.ndarray:
        return as_numbers(frame[column_name(frame, name, asker)], row_locator(frame.index))

    def codes(name: str, role: str) -> tuple[np.ndarray, pd.Index]:
        return coded(frame[[column_name(frame, name, f"{role}=")]].set_axis([role], axis=1), role, "lines")

    if roles.price is not None and roles.spend is not None:
        raise DataError("Give price=, or else spend= and quantity=, but not both.")
    if roles.spend is not None and roles.quantity is None:
        raise DataError("spend= needs quantity=. If every line is one unit, name the column with price= instead.")
    units = np.ones(len(frame)) if roles.quantity is None else numbers(roles.quantity, "quantity=")
    units = np.where(units > 0, units, np.nan)
    price = (
        numbers(roles.price or "price", "price=") * np.sign(units)
        if roles.spend is None
        else numbers(roles.spend, "spend=") / units
    )
    found = {role: codes(getattr(roles, role), role) for role in ("user", "period", "item")}
    rows = pd.DataFrame({role: values for role, (values, _) in found.items()})
    keys = [codes(name, "trip") for name in ([roles.trip] if isinstance(roles.trip, str) else roles.trip)]
    rows["trip"] = rows.groupby([rows["user"], rows["period"], *(values for values, _ in keys)]).ngroup()
    labels = {role: own for role, (_, own) in found.items()}
    if len(keys) == 1 and len(keys[0][1]) == rows["trip"].max() + 1:
        rows["trip"], labels["trip"] = keys[0]
    rows["price"] = _rounded(price)
    rows["regular"] = (
        np.nan if roles.regular_price is None else _rounded(numbers(roles.regular_price, "regular_price="))
    )
    return rows, labels


def _rounded(prices: np.ndarray) -> np.ndarray:
    """To six significant digits, so that division leaves equal prices equal."""
    prices = np.where(np.isfinite(prices) & (prices > 0), prices, np.nan)
    scale = 10.0 ** (5 - np.floor(np.log10(prices)))
    return np.rint(prices * scale) / scale


def _catalogue(frame: pd.DataFrame, roles: Roles, items: Any, labels: pd.Index) -> pd.DataFrame:
    """A row for each item code, with its `category` and any attributes."""
    keys = {roles.item: "item", roles.category or "category": "category"}
    table = None if items is None else _keyed(items, "items", {roles.item: "item"})
    if roles.category is None:
        table = pd.DataFrame({"item": labels}) if table is None else table
        table = table.assign(category=coded(table, "item", "items")[0])
    elif table is not None and match(roles.category, table.columns) is not None:
        table = _keyed(table, "items", keys)
    else:
        own = frame[[column_name(frame, name, f"{role}=") for name, role in keys.items()]].set_axis(
            ["item", "category"], axis=1
        )
        own = own.drop_duplicates()
        table = own if table is None else own.merge(table, how="left", on="item")
    codes, listed = coded(table, "item", "items")
    refuse_repeats(codes, table, ["item"], "items", "Give each item one category.")
    rows = np.append(np.argsort(codes), -1)[positions(labels, listed)]
    catalogue = table.drop(columns="item").reset_index(drop=True).reindex(rows).reset_index(drop=True)
    return catalogue.assign(category=catalogue["category"].where(catalogue["category"].astype(str).str.strip() != ""))


def _trips(
    rows: pd.DataFrame, frame: pd.DataFrame, labels: dict[str, pd.Index], held_out: Any, least: int, seed: int
) -> pd.DataFrame:
    first = rows.drop_duplicates("trip")
    trips = first[["trip", "user", "period"]]
    if (day := match("day", frame.columns)) is not None:
        trips = trips.assign(day=frame.iloc[first.index, day].to_numpy())
    trips = trips[trips.groupby("user")["trip"].transform("size") >= least].set_index("trip").sort_index()
    if trips.empty:
        raise DataError(f"None of the {len(labels['user']):,} users made {least} trips. Lower min_trips=.")
    return trips.assign(part=split_of(trips["user"].to_numpy(), trips["period"].to_numpy(), held_out, seed))


def _modal_prices(rows: pd.DataFrame, column: str) -> pd.Series:
    """By item and period, the price that most users paid. Each has one vote, and a tie goes to the higher price."""
    votes = rows.drop_duplicates(["item", "period", "user", column]).groupby(["item", "period", column]).size()
    ranked = votes.reset_index(name="votes").sort_values(["votes", column])
    return ranked.groupby(["item", "period"])[column].last()


def _chosen_items(
    source: pd.DataFrame,
    seen: pd.Series,
    category: pd.Series,
    periods: int,
    limits: Mapping[str, Any],
    notes: list[str],
) -> np.ndarray:
    cells = source.groupby(["item", "period"])["price"].transform("size")
    agrees = (source["price"] / source.join(seen.rename("mode"), on=["item", "period"])["mode"] - 1).abs() < _SAME_PRICE
    sold = seen.index.to_frame(index=False)
    gaps = sold.groupby("item")["period"].diff().fillna(sold["period"] + 1).groupby(sold["item"]).max() - 1
    table = pd.DataFrame(
        {
            "lines": source.groupby("item").size(),
            "agreement": agrees[cells >= _MIN_LINES_TO_JUDGE].groupby(source["item"]).mean(),
        }
    )
    table["category"], table["gap"] = category, np.maximum(gaps, periods - 1 - sold.groupby("item")["period"].max())
    rules = {
        "have no category": table["category"].isna(),
        "have no common unit price, like goods sold by weight": table["agreement"] < _MIN_AGREEMENT,
        f"were sold in under {limits['min_periods']} periods": sold.groupby("item").size() < limits["min_periods"],
        f"go unsold for over {limits['max_gap']} periods": table["gap"]
        > (periods if limits["max_gap"] is None else limits["max_gap"]),
    }
    total = len(table)
    for reason, failed in rules.items():
        if (failed := failed[table.index]).any():
            notes.append(f"{failed.sum():,} of {total:,} items {reason}, and were left out.")
            table = table[~failed]
    if table.empty:
        raise DataError(f"No item is left to model. {' '.join(notes)}")
    table = (
        table.sort_values("lines", ascending=False, kind="stable")
        .groupby("category")
        .head(limits["items_per_category"] or total)
    )
    best = table.groupby("category")["lines"].sum().nlargest(limits["categories"] or total).index
    table = table[table["category"].isin(best)]
    notes.append(
        f"The {len(table):,} items kept make up {table['lines'].sum() / len(source):.1%} of the training lines."
    )
    return np.sort(table.index.to_numpy())


def _price_table(source: pd.DataFrame, seen: pd.Series, items: np.ndarray, periods: int) -> pd.DataFrame:
    """A period without a sale gets the last regular price times the item's usual discount, or else its usual price.

    The last price paid would be a poor guess: it is a deal more often than the shelf price is.
    """

    def grid(values: pd.Series) -> pd.DataFrame:
        return values[values.index.isin(items, level="item")].unstack().reindex(index=items, columns=range(periods))

    paid, regular = grid(seen), grid(_modal_prices(source, "regular")).ffill(axis=1).bfill(axis=1)
    nearby = paid.T.rolling(_NEARBY, center=True, min_periods=1).median().T.ffill(axis=1).bfill(axis=1)
    usual = regular.mul((paid / regular).median(axis=1), axis=0).fillna(nearby)
    # A long silence before the first sale or after the last means that the item was not stocked.
    stocked = (
        paid.ffill(axis=1).bfill(axis=1, limit=_EDGE).notna() & paid.bfill(axis=1).ffill(axis=1, limit=_EDGE).notna()
    )
    table = pd.DataFrame({"price": paid.fillna(usual).where(stocked).stack(), "imputed": paid.isna().stack()})
    return table.dropna().rename_axis(["item", "period"])


def _with_controls(
    prices: pd.DataFrame, controls: Any, roles: Roles, labels: dict[str, pd.Index], notes: list[str]
) -> pd.DataFrame:
    table = _keyed(controls, "controls", {roles.item: "item", roles.period: "period"})
    if clash := [name for name in ("price", "imputed") if name in table]:
        raise DataError(f"controls= has a column {clash[0]!r}, which is built from the lines. Rename or drop it.")
    keys = {}
    for key in ("item", "period"):
        codes, own = coded(table, key, "controls")
        keys[key] = positions(own, labels[key])[codes]
    if (repeats := table.duplicated(["item", "period"]).to_numpy()).any():
        raise DataError(
            f"In controls, {counted(repeats, table, ['item', 'period'])} repeat an earlier row's key. Keep one of each."
        )
    merged = prices.merge(table.assign(**keys), how="left", on=["item", "period"], indicator="_listed")
    unlisted = merged.pop("_listed").eq("left_only")
    if unlisted.all():
        raise DataError("No row of controls= matches an item and period of the lines. Use the same labels in both.")
    strays = int(((keys["item"] < 0) | (keys["period"] < 0)).sum())
    items, periods = (int(unlisted.groupby(merged[key]).all().sum()) for key in ("item", "period"))
    notes.append(
        f"{strays:,} of {len(table):,} rows of controls name an item or period that no line has. {items:,} kept items "
        f"and {periods:,} periods have no row at all, and count as never promoted."
    )
    if strays > len(table) / 10 and items + periods:
        warn(f"{notes[-1]} Check that both tables spell these labels alike.")
    for name in table.columns.drop(["item", "period"]):
        numeric = pd.api.types.is_numeric_dtype(table[name])
        merged[name] = merged[name].astype(float if numeric else object).mask(unlisted, 0 if numeric else "0")
    return merged
