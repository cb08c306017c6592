"""Choice data drawn from a model whose parameters are known."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from structural.choice import ChoiceData, ChoiceModel, MixedLogit
from structural.errors import require_count
from structural.numerics.memory import require_memory
from structural.tables.expressions import columns_of
from structural.tables.formulas import ParsedTerm, parse_formula


def simulate_choices(
    model: ChoiceModel,
    parameters: Mapping[str, float],
    *,
    items: Sequence[Any] = ("a", "b", "c", "d"),
    users: int = 500,
    cases: int = 10,
    outside: Any = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A long table with the columns `user`, `case`, `item`, `chosen`, and each column that the model names.

    `price` is uniform between 1 and 3, and other item features are standard normal. Case terms and demographics are
    standard normal, one value per user. For features of your own, use `model.simulate`.

    Args:
        model: Any choice model.
        parameters: A value for each row of its summary.
        items: The products.
        users: How many users.
        cases: Choices per user.
        outside: The label of an outside good to add, whose features are zero.
        seed: The same seed gives the same table.
    """
    require_count("users", users, 1)
    require_count("cases", cases, 1)
    item_part, *case_parts = parse_formula(model.formula)
    case_parts += [parse_formula(text)[0] for text in model.demographic_formulas()]
    personal = _columns(sum(case_parts, ()))
    features = [name for name in _columns(item_part) if name not in personal]
    labels = [*items, *([] if outside is None else [outside])]
    rows = users * cases * len(labels)
    require_memory(4 * rows * (4 + len(features) + len(personal)), f"{rows:,} rows", "Simulate fewer users or cases.")

    rng, row = np.random.default_rng(seed), np.arange(rows)
    table = pd.DataFrame({"user": row // (cases * len(labels)), "case": row // len(labels)})
    table["item"] = pd.Index(labels)[row % len(labels)]
    for name in features:
        values = rng.uniform(1, 3, rows) if name == "price" else rng.standard_normal(rows)
        table[name] = np.where(row % len(labels) < len(items), values, 0.0)
    for name in personal:
        table[name] = rng.standard_normal(users)[table["user"]]
    return _with_choices(table, model, parameters, outside, seed)


def coffee(seed: int = 0) -> pd.DataFrame:
    """The starter study's sample: 150 simulated shoppers on 8 trips each, choosing among three coffees or none."""
    rng, brands = np.random.default_rng(seed), ["alto", "bruno", "casa", "none"]
    row = np.arange(150 * 8 * 4)
    table = pd.DataFrame({"user": 1 + row // 32, "case": 1 + row // 4, "item": np.array(brands)[row % 4]})
    table["price"] = (np.array([6.0, 5.5, 4.5, 0.0])[row % 4] * rng.uniform(0.7, 1.3, row.size)).round(2)
    table["promoted"] = ((rng.random(row.size) < 0.2) & (row % 4 < 3)).astype(int)
    model = MixedLogit("price + promoted", random={"price": "-lognormal"})
    truth = {"log_mean[price]": 0.0, "log_sd[price]": 0.2, "promoted": 0.8}
    truth |= {"intercept[alto]": 5.0, "intercept[bruno]": 4.4, "intercept[casa]": 3.2}
    table = _with_choices(table, model, truth, "none", seed)
    return table.rename(columns={"user": "shopper", "case": "trip", "item": "brand", "chosen": "bought"})


def _with_choices(
    table: pd.DataFrame, model: ChoiceModel, parameters: Mapping[str, float], outside: Any, seed: int
) -> pd.DataFrame:
    price = "price" if "price" in table else None
    data = ChoiceData.from_long(table, case="case", item="item", user="user", price=price, outside=outside)
    table.insert(3, "chosen", model.simulate(data, parameters, seed + 1).to_long()["chosen"])
    return table


def _columns(terms: tuple[ParsedTerm, ...]) -> list[str]:
    return list(dict.fromkeys(name for term in terms for _, factor in term for name in sorted(columns_of(factor))))
