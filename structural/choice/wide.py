"""Reshape a table with a row per case and a column per item and feature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError, listing, show, suggestion
from structural.numerics.memory import require_memory
from structural.tables.frames import column_name, match, spelling
from structural.tables.values import as_labels, row_locator


@dataclass(frozen=True)
class Lengthened:
    """A row for every case and item. `columns[stem][item]` is the wide column that each value came from."""

    frame: pd.DataFrame
    cases: pd.Index
    items: pd.Index
    chosen: np.ndarray | None
    columns: dict[str, dict[Any, str]]


def lengthen(
    table: pd.DataFrame,
    chosen: str | None,
    price: str | None,
    sep: str,
    items: Sequence[Any] | None,
    case: str | None,
    available: str | None,
    outside: Any,
) -> Lengthened:
    locate = row_locator(table.index)
    picks, picked = None, []
    if chosen is not None:
        chosen = column_name(table, chosen, "chosen=")
        picks, labels = as_labels(table[chosen], locate, fold_case=True)
        picked = labels.tolist()
    headers = [name for name in table.columns if name != chosen]
    bought = [label for label in picked if outside is None or spelling(label) != spelling(outside)]
    found = _discover_items(headers, bought, price, sep) if items is None else list(items)
    if outside is not None and match(outside, found) is None:
        if picks is not None and match(outside, picked) is None and not _item_columns(headers, [outside], sep):
            raise DataError(
                f"outside={show(outside)} is never chosen and has no columns. {suggestion(outside, picked)} "
                "If the data hold only purchases, leave it out and give counterfactuals an outside_share=."
            )
        found.append(outside if (known := match(outside, picked)) is None else picked[known])
    found = sorted(found, key=lambda label: (isinstance(label, str), label))
    columns = _item_columns(headers, found, sep)

    described = {item for by_item in columns.values() for item in by_item}
    if not described:
        raise DataError(
            f"No column is named like {f'price{sep}{found[0] if found else 1}'!r}: a stem, sep={sep!r}, then one of "
            f"the items {listing(found)}. The columns are {listing(headers, 12)}. Check sep=, and that the choices "
            "are spelled as the columns end."
        )
    described.update(item for item in found if outside is not None and spelling(item) == spelling(outside))
    positions = [match(label, found) for label in picked]
    strays = [code for code, place in enumerate(positions) if place is None or found[place] not in described]
    if strays and picks is not None:
        raise DataError(
            f"Column {chosen!r} holds {listing([picked[code] for code in strays])} in "
            f"{locate(np.isin(picks, strays), chosen)}, but the items with columns are "
            f"{listing([item for item in found if item in described], 10)}. Correct these values, or pass "
            f"outside={show(picked[strays[0]])} if it means no purchase."
        )

    used = {name for by_item in columns.values() for name in by_item.values()}
    shared = [name for name in headers if name not in used and match(name, columns) is None]
    what = f"Reshaping {len(table):,} cases by {len(found):,} items"
    require_memory(2 * len(table) * len(found) * (len(shared) + len(columns)), what, "Drop the columns not needed.")
    frame = table[shared].take(np.repeat(np.arange(len(table)), len(found))).reset_index(drop=True)
    order = np.arange(len(frame)).reshape(len(found), -1).T.ravel()
    for stem, by_item in columns.items():
        # An item with no availability column is always on offer.
        absent = 1.0 if available is not None and spelling(stem) == spelling(available) else np.nan
        parts = [table[by_item[item]] if item in by_item else pd.Series(absent, table.index) for item in found]
        frame[stem] = pd.concat(parts, ignore_index=True).take(order).reset_index(drop=True)
    codes = None if picks is None else np.array(positions)[picks]
    return Lengthened(frame, _case_labels(table, case), pd.Index(found, name="item"), codes, columns)


def _case_labels(table: pd.DataFrame, case: str | None) -> pd.Index:
    if case is None:
        return table.index if table.index.is_unique else pd.RangeIndex(len(table))
    name = column_name(table, case, "case=")
    codes, labels = as_labels(table[name], row_locator(table.index), fold_case=False)
    if (repeated := pd.Index(codes).duplicated()).any():
        where = row_locator(table.index)(repeated, name)
        raise DataError(f"Column {name!r} repeats an earlier case in {where}. Wide data have one row per case.")
    return labels[codes].rename(name)


def _item_columns(headers: list[str], items: list[Any], sep: str) -> dict[str, dict[Any, str]]:
    """The columns by stem and item. The longest label wins, so that `price11` is not read as item 1."""
    endings = sorted(((sep.casefold() + spelling(item), item) for item in items), key=lambda pair: -len(pair[0]))
    columns: dict[str, dict[Any, str]] = {}
    for name in headers:
        for ending, item in endings:
            if name.casefold().endswith(ending) and (stem := name[: -len(ending)].strip()):
                known = match(stem, columns)
                by_item = columns.setdefault(stem if known is None else list(columns)[known], {})
                if item in by_item:
                    raise DataError(f"Columns {by_item[item]!r} and {name!r} both give {stem!r} for {show(item)}.")
                by_item[item] = name
                break
    # Without a separator, one column such as 'wave1' ends in an item by chance.
    return {stem: by_item for stem, by_item in columns.items() if sep or len(by_item) > 1 or len(items) == 2}


def _discover_items(headers: list[str], bought: list[Any], price: str | None, sep: str) -> list[Any]:
    """The chosen items, and those that nobody chose but that have a column for every stem."""
    if not bought and price is None:
        raise DataError("Without choices, wide data need price= or items= to tell which items there are.")
    columns = _item_columns(headers, bought, sep)
    widest = max(map(len, columns.values()), default=0)
    stems = [stem for stem, by_item in columns.items() if len(by_item) == widest] if bought else [str(price)]
    taken = {name for by_item in columns.values() for name in by_item.values()}

    def endings(stem: str) -> dict[str, str]:
        prefix = (stem + sep).casefold()
        rests = [
            name[len(prefix) :].strip() for name in headers if name not in taken and name.casefold().startswith(prefix)
        ]
        return {spelling(rest): rest for rest in rests if rest}

    if not stems:
        return bought
    by_stem = [endings(stem) for stem in stems]
    unchosen = {key: rest for key, rest in by_stem[0].items() if all(key in other for other in by_stem)}
    priced = endings(price) if price is not None else {}
    if unclear := [rest for key, rest in priced.items() if key not in unchosen and (sep or key.isdigit())]:
        raise DataError(
            f"{listing(unclear)} have a {price!r} column, but are never chosen and lack other columns, so they "
            "may or may not be items. List the items with items=."
        )
    numbered = not any(isinstance(label, str) for label in bought) and all(rest.isdigit() for rest in unchosen)
    return bought + [int(rest) if numbered else rest for rest in unchosen.values()]
