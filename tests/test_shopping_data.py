"""The shopping tables, till lines and the audit. Nothing here compiles."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from scipy import stats

import structural
from structural import DataError, datasets
from structural.shopping import NestedFactorization, PastShares, PoissonFactorization, ShoppingData, compare

NAMES = ("trips", "purchases", "prices", "items", "users")
SIMULATED = datasets.simulate_shopping(200, 3, 5, 20, trips=20, purchase_rate=0.2, out_of_stock=0)


def tables(**changes):
    return {name: getattr(SIMULATED, name).copy() for name in NAMES} | changes


def till_lines():
    """Each purchase as a line, and a line of something uncategorised on every trip."""
    bought = SIMULATED.purchases.merge(SIMULATED.trips).merge(SIMULATED.prices).merge(SIMULATED.items)
    return pd.concat([bought, SIMULATED.trips.assign(item=99, price=1.0)], ignore_index=True)


def repeated(name):
    return {name: pd.concat([getattr(SIMULATED, name), getattr(SIMULATED, name).head(2)])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"items": SIMULATED.items.iloc[1:]}, "20 of 300 rows .* no category"),
        ({"items": SIMULATED.items.replace({"category": {"c0": None}})}, "5 of 15 rows .* no category"),
        ({"trips": SIMULATED.trips.iloc[100:]}, "belong to no row of trips"),
        ({"prices": SIMULATED.prices.query("item != 3")}, "no price in that trip's period"),
        ({"prices": SIMULATED.prices.query("period != 3")}, "periods in which no item has a price"),
        (
            {"prices": SIMULATED.prices.assign(price=lambda table: table.price * (table.item > 0))},
            "20 of 300 rows .* not a positive",
        ),
        ({"trips": SIMULATED.trips.drop(columns="user")}, "lacks 'user'"),
        ({"users": SIMULATED.users.assign(user=lambda table: table.user + 1000)}, "No user of trips"),
        *((repeated(name), f"In {name}, 2 of .* repeat") for name in NAMES),
    ],
)
def test_bad_tables_are_counted_and_named(changes, message):
    with pytest.raises(DataError, match=message):
        ShoppingData(**tables(**changes))


def test_several_items_of_a_category_are_refused_or_reported():
    first = SIMULATED.purchases.head(7)
    crowded = tables(purchases=pd.concat([SIMULATED.purchases, first.assign(item=(first["item"] + 1) % 5)]))
    with pytest.raises(DataError, match=r"7 of .* trips .*multiple='one'"):
        ShoppingData(**crowded)
    data = ShoppingData(**crowded, multiple="one")
    assert len(data.panel.purchase_item) == len(SIMULATED.purchases)
    assert "dropped 7 of" in data.split()[0].audit().diagnostics()
    with pytest.raises(DataError, match="several items"):
        NestedFactorization().fit(ShoppingData(**crowded, multiple="all"))


@given(st.integers(0, 100), st.booleans())
def test_row_order_and_the_spelling_of_keys_change_nothing(seed, polars):
    shuffled = {name: table.sample(frac=1, random_state=seed) for name, table in tables().items()}
    shuffled["purchases"] = shuffled["purchases"].astype(str)
    for name in ("trips", "prices"):
        shuffled[name]["period"] = "week " + shuffled[name]["period"].astype(str)
    panel = ShoppingData(**{name: pl.from_pandas(table) if polars else table for name, table in shuffled.items()}).panel
    for name in ("prices", "occasion_user", "occasion_period", "occasion_trips", "purchase_occasion", "purchase_item"):
        np.testing.assert_array_equal(getattr(panel, name), getattr(SIMULATED.panel, name))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controls": ["mailr"]}, "Did you mean 'mailer'"),
        ({"controls": ["mailer", "twice"]}, "'twice' adds nothing"),
        ({"controls": ["gappy"]}, "'gappy' is missing in 20 of 300 rows"),
        ({"demographics": ["age"]}, "'age', which does not exist"),
        ({"priors": {"lambda": 0.5}}, "NumPyro distribution"),
        ({"factors": -1}, "factors="),
    ],
)
def test_bad_models_are_refused_before_fitting(options, message):
    prices = SIMULATED.prices.assign(
        twice=lambda table: 2 * table.mailer, gappy=lambda table: table.mailer.where(table.item > 0)
    )
    with pytest.raises(DataError, match=message):
        NestedFactorization(**options).fit(ShoppingData(**tables(prices=prices)))


def test_till_lines_give_back_the_shelf_prices():
    data = ShoppingData.from_transactions(
        till_lines(), controls=SIMULATED.prices.query("mailer > 0").drop(columns="price")
    )
    both = data.prices.merge(SIMULATED.prices, on=["item", "period"], suffixes=("", "_true"))
    assert (both["price"] == both["price_true"])[~both["imputed"]].all()
    assert (both["mailer"] == both["mailer_true"]).all()
    assert 0 < data.audit().summary().loc["prices imputed", "value"] == data.prices["imputed"].mean()
    parts = [
        set(zip(part.trips["user"], part.trips["period"], strict=True)) for part in (data, data.validation, data.test)
    ]
    assert not (parts[0] & parts[2] or parts[0] & parts[1])
    assert sum(len(part.trips) for part in (data, data.validation, data.test)) == len(SIMULATED.trips)
    assert len(data.test.trips) / len(SIMULATED.trips) == pytest.approx(0.2, abs=0.03)


def test_held_out_lines_inform_neither_prices_nor_items():
    lines = till_lines()
    data = ShoppingData.from_transactions(lines, items_per_category=3)
    held = ~lines["trip"].isin(data.trips["trip"])
    lines.loc[held, "price"] *= 0.1
    lines.loc[held & (lines["category"] == "c0"), "item"] = 0
    again = ShoppingData.from_transactions(lines.sample(frac=1, random_state=0), items_per_category=3)
    pd.testing.assert_frame_equal(again.prices, data.prices)


def test_an_honest_panel_passes_the_audit_even_with_a_price_for_every_trip():
    by_trip = SIMULATED.trips.merge(SIMULATED.prices).assign(period=lambda table: table.trip)
    data = ShoppingData(**tables(trips=SIMULATED.trips.assign(period=SIMULATED.trips["trip"]), prices=by_trip))
    assert data.audit().ok
    assert datasets.simulate_shopping(30, 3, 8, 200, trips=20, out_of_stock=0.4).audit().ok


def test_the_audit_catches_the_paid_price_of_the_chosen_item():
    regular = SIMULATED.prices.groupby("item")["price"].transform("max")
    by_trip = SIMULATED.trips.merge(SIMULATED.prices.assign(regular=regular)).merge(
        SIMULATED.purchases.assign(chosen=1), how="left"
    )
    prices = by_trip.assign(
        period=by_trip["trip"], price=by_trip["price"].where(by_trip["chosen"] == 1, by_trip["regular"])
    )
    audit = ShoppingData(**tables(trips=SIMULATED.trips.assign(period=SIMULATED.trips["trip"]), prices=prices)).audit()
    assert audit.diagnostics().problems[0].startswith("Prices seem to depend")


def test_the_audit_catches_availability_inferred_from_sales():
    trips = SIMULATED.trips.assign(store_week=lambda table: table.user % 10 * 100 + table.period)
    sold = SIMULATED.purchases.merge(trips).merge(SIMULATED.prices).drop_duplicates(["item", "store_week"])
    trips, prices = (table.assign(period=table["store_week"]) for table in (trips, sold))
    data = ShoppingData(**tables(trips=trips[trips["period"].isin(prices["period"])], prices=prices))
    assert any(problem.startswith("Availability seems to depend") for problem in data.audit().diagnostics().problems)


def test_an_item_whose_price_never_moves_is_flagged():
    prices = SIMULATED.prices.assign(price=lambda table: table.price.where(table.item != 4, 2.0))
    audit = ShoppingData(**tables(prices=prices)).audit()
    assert "1 of 15 items (4) never moves" in audit.diagnostics().problems[0]
    assert audit.plot().axes


def test_a_price_a_hundred_times_too_high_is_flagged():
    prices = SIMULATED.prices.assign(
        price=SIMULATED.prices["price"] * np.append(100, np.ones(len(SIMULATED.prices) - 1))
    )
    assert "over 8 times above or below" in ShoppingData(**tables(prices=prices)).audit().diagnostics().problems[0]


def test_the_poisson_numpyro_model_has_the_stated_likelihood():
    panel, rng = SIMULATED.panel, np.random.default_rng(0)
    values = {"user_factors": rng.gamma(2, size=(200, 2)), "item_factors": rng.gamma(2, size=(15, 2))}
    values |= {"activity": np.ones(200), "popularity": np.ones(15)}
    site = handlers.trace(handlers.substitute(PoissonFactorization(2).numpyro_model, values)).get_trace(SIMULATED)[
        "purchases"
    ]
    on_offer = SIMULATED.trips.merge(SIMULATED.prices).groupby("item").size().to_numpy() / len(SIMULATED.trips)
    rates = np.outer(panel.user_trips / panel.user_trips.mean(), on_offer) * (
        values["user_factors"] @ values["item_factors"].T
    )
    np.testing.assert_allclose(site["fn"].rate, rates, rtol=1e-5)
    bought = SIMULATED.purchases.merge(SIMULATED.trips)
    np.testing.assert_array_equal(
        site["value"], pd.crosstab(bought["user"], bought["item"]).reindex(range(200), fill_value=0)
    )


def test_poisson_factorization_finds_habits_and_survives_saving(tmp_path):
    train, test = datasets.simulate_shopping(300, 6, 5, 20, trips=60).split()
    fit, pooled = PoissonFactorization(10).fit(train), PoissonFactorization(1).fit(train)
    assert fit.score(test)["item"] > pooled.score(test)["item"] + 0.1
    observed = train.panel.sales.sum(axis=0) / (train.panel.period_trips @ train.panel.available)
    assert ((fit.summary()["lower"] < observed) & (observed < fit.summary()["upper"])).all()
    structural.save(fit, tmp_path / "fit.structural")
    assert structural.load(tmp_path / "fit.structural").predict(test).equals(fit.predict(test))


def test_event_scores_match_a_direct_calculation():
    train, test = datasets.simulate_shopping(100, 2, 4, 15, out_of_stock=0.1).split()
    table = compare(train, test, {"habits": PastShares(), "poisson": PoissonFactorization(3)}, on="own_price")
    prices = test.prices.pivot(index="period", columns="item", values="price")
    moved = (np.log(prices).diff().abs() >= 0.05).loc[test.trips["period"]].to_numpy()
    chance = table.fits["habits"].predict(test)
    bought = pd.crosstab(test.purchases["trip"], test.purchases["item"]).reindex_like(chance).fillna(0)
    scores = table.summary().loc["habits"].xs("all")["estimate"]
    assert scores["individual"] == pytest.approx(stats.bernoulli.logpmf(bought, chance)[moved].mean())
    sold, expected = (
        part.where(moved).groupby(test.trips["period"].to_numpy()).sum(min_count=1) for part in (bought, chance)
    )
    assert scores["aggregate"] == pytest.approx(np.nanmean(stats.poisson.logpmf(sold, expected)))
    gaps = stats.bernoulli.logpmf(bought, table.fits["poisson"].predict(test)) - stats.bernoulli.logpmf(bought, chance)
    users = np.broadcast_to(test.trips["user"].to_numpy()[:, None], moved.shape)[moved]
    paired = pd.Series(gaps[moved] - gaps[moved].mean()).groupby(users).sum()
    row = table.summary(against="habits").loc["poisson", "all", "individual"]
    assert row["gap"] == pytest.approx(gaps[moved].mean())
    assert row["gap_std_error"] == pytest.approx(paired.std() * np.sqrt(len(paired)) / moved.sum())
    assert row["gap_std_error"] < row["std_error"] / 2
    with pytest.warns(structural.StructuralWarning, match="also fitted"):
        compare(train, test, {"leaky": PastShares().fit(test)})
    assert table.table().shape == (2, 6)
    assert table.best is table.fits[table.summary().xs(("all", "individual"), level=(1, 2))["estimate"].idxmax()]


def test_a_part_can_be_split_again_and_unclear_periods_are_refused():
    train, validation = SIMULATED.split(0.2)[0].split(0.2)
    assert len(validation.trips) / len(train.trips) == pytest.approx(0.25, abs=0.05)
    with pytest.raises(DataError, match="order in time"):
        ShoppingData(
            **tables(prices=SIMULATED.prices.assign(period=lambda table: table.period.map("{:02}/01/2020".format)))
        )


def test_banded_and_missing_demographics_are_categories():
    users = SIMULATED.users.assign(size=np.resize(["1", "2", "5+", None], 200))
    arrays = NestedFactorization(demographics=["size"]).prepare(ShoppingData(**tables(users=users)))
    assert arrays.known["demographics"].shape == (200, 4)
