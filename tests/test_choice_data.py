"""Data as people have them give the clean data's answer, or an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import MIXED, compilations, long_data, problems_allowed
from hypothesis import given
from hypothesis import strategies as st

from structural import DataError, StructuralWarning, choice

MODEL = choice.Logit("price + quality")


def estimates(data, model=MODEL, **options):
    return model.fit(data, "mle", **options).summary()


def assert_same(left, right, rtol=1e-7):
    pd.testing.assert_frame_equal(left, right, rtol=rtol)


def widen(table, sep="."):
    wide = table.pivot(index="case", columns="item", values=["price", "quality"])
    wide.columns = [f"{stem}{sep}{item}" for stem, item in wide.columns]
    return wide.join(table[table["chosen"] == 1].set_index("case")[["item", "user"]].rename(columns={"item": "pick"}))


def wide_data(wide, **roles):
    return choice.ChoiceData.from_wide(wide, **({"chosen": "pick", "user": "user", "price": "price"} | roles))


@pytest.mark.parametrize("sep", [".", "_", ""])
def test_wide_and_long_agree(table, sep):
    assert_same(estimates(wide_data(widen(table, sep), sep=sep)), estimates(long_data(table)))


def test_polars_and_pandas_agree(table):
    assert_same(estimates(long_data(pl.from_pandas(table))), estimates(long_data(table)))
    assert_same(estimates(wide_data(pl.from_pandas(widen(table)))), estimates(long_data(table)))


@given(seed=st.integers(0, 1000))
def test_row_order_changes_nothing(_logit_table, seed):
    shuffled = long_data(_logit_table.sample(frac=1, random_state=seed))
    assert_same(estimates(shuffled), estimates(long_data(_logit_table)))


def test_rows_need_not_be_grouped_by_user(mixed_data, mixed_fit):
    table = mixed_data.to_long()
    table["case"] = np.random.default_rng(0).permutation(table["case"].max() + 1)[table["case"]]
    shuffled = long_data(table.sample(frac=1, random_state=0))
    assert_same(estimates(shuffled, MIXED, simulations=200), mixed_fit.summary(), rtol=1e-5)


@given(power=st.integers(-7, 7))
def test_units_only_rescale_the_coefficient(_logit_table, power):
    scaled = estimates(long_data(_logit_table.assign(price=_logit_table["price"] * 10.0**power)))
    scaled.loc["price"] *= 10.0**power
    assert_same(scaled, estimates(long_data(_logit_table)), rtol=1e-6)


def test_a_missing_row_is_an_unavailable_item(table):
    offered = (table["chosen"] == 1) | (np.random.default_rng(0).random(len(table)) > 0.3)
    ragged = long_data(table[offered])
    flagged = table.assign(offered=np.where(offered, "Yes", "no"), price=table["price"].where(offered))
    assert_same(estimates(ragged), estimates(long_data(flagged, available="offered")))
    fit = MODEL.fit(ragged, "mle")
    predicted = fit.predict().to_numpy().ravel()
    assert (predicted[~offered] == 0).all()
    assert np.log(predicted[table["chosen"] == 1]).sum() == pytest.approx(fit.log_likelihood)


def test_retyped_values_give_the_same_answer(table):
    rng = np.random.default_rng(0)
    messy = table.assign(
        item=table["item"].where(rng.random(len(table)) > 0.1, " " + table["item"].str.upper()),
        chosen=table["chosen"].map({1: " YES", 0: "no "}),
        price=table["price"].map(lambda value: f" {value!r}"),
        user=table["user"].astype("Int64"),
    ).rename(columns={"price": " Price", "quality": "QUALITY"})
    assert_same(estimates(long_data(messy)), estimates(long_data(table)))


def test_case_numbers_may_restart_for_each_user(table):
    assert_same(estimates(long_data(table.assign(case=table["case"] % 6))), estimates(long_data(table)))


def test_editing_the_table_afterwards_does_not_reach_the_data(table):
    data, before = long_data(table), estimates(long_data(table))
    table.loc[:, "price"] = 0.0
    assert_same(estimates(data), before)


def test_three_spellings_of_an_outside_good_agree(table):
    idle = table["item"] == "a"
    zeros = table.assign(price=table["price"].mask(idle, 0), quality=table["quality"].mask(idle, 0))
    blanks = table.assign(price=table["price"].mask(idle), quality=table["quality"].mask(idle))
    wide = widen(table).drop(columns=["price.a", "quality.a"])
    for model in (MODEL, choice.Logit("log(price) + quality")):
        expected = estimates(long_data(zeros, outside="a"), model)
        for data in (
            long_data(blanks, outside="a"),
            long_data(table[~idle], outside="a"),
            wide_data(wide, outside="a"),
        ):
            assert_same(estimates(data, model), expected)


def test_counts_equal_repeated_cases(table):
    table["count"] = 1 + table["case"] % 3
    repeated = pd.concat([table[table["count"] > copy].assign(copy=copy) for copy in range(3)])
    weighted = long_data(table, weight="count", frequency=True, user=None)
    plain = long_data(repeated, case=["case", "copy"], user=None)
    for covariance in ("sandwich", "hessian", "opg"):
        assert_same(estimates(weighted, covariance=covariance), estimates(plain, covariance=covariance))
    assert MODEL.fit(weighted, "mle").log_likelihood == pytest.approx(MODEL.fit(plain, "mle").log_likelihood)


@pytest.mark.parametrize("method", ["mle", "svi"])
def test_the_scale_of_sampling_weights_adds_no_confidence(table, method):
    weights = 1.0 + table["case"] % 3
    small, large = (MODEL.fit(long_data(table.assign(w=weights * k), weight="w"), method).summary() for k in (1, 5000))
    assert_same(small, large, rtol=1e-5)


def test_mixed_logit_counts_equal_repeated_users(mixed_data):
    table = mixed_data.to_long().query("user < 150")
    doubled = MIXED.fit(long_data(table.assign(w=2), weight="w", frequency=True), "mle", covariance="hessian")
    single = MIXED.fit(long_data(table), "mle", covariance="hessian")
    assert doubled.log_likelihood == pytest.approx(2 * single.log_likelihood)
    np.testing.assert_allclose(doubled.summary()["std_error"] * np.sqrt(2), single.summary()["std_error"], rtol=1e-4)


def changed(table, rows, **values):
    for name, value in values.items():
        table[name] = table[name].astype(object if isinstance(value, str) else float)
        table.loc[rows, name] = value
    return table


BAD_DATA = {
    "no choice": (
        lambda t: long_data(changed(t, t["case"].isin([3, 9]), chosen=0)),
        r"'chosen' marks none in 2 of 600.*case = 3, 9",
    ),
    "two choices": (
        lambda t: long_data(changed(t, t["case"] == 5, chosen=1)),
        r"several in 1 of 600 cases \(case = 5\)",
    ),
    "odd flag": (lambda t: long_data(changed(t, 2, chosen=2)), r"'chosen' should hold 1/0.*2\.0"),
    "repeated row": (lambda t: long_data(pd.concat([t, t.iloc[[9]]])), r"more than once.*case = 2; item = 'b'"),
    "missing price": (
        lambda t: long_data(changed(t, 9, price=np.nan)),
        r"'price' is missing.*1 of 2,400 rows \(case = 2",
    ),
    "infinite feature": (lambda t: long_data(changed(t, 9, quality=np.inf)), r"'quality' is missing or infinite"),
    "text in a number": (
        lambda t: long_data(changed(t, 9, quality="1.2.3x")),
        r"'quality' should hold numbers.*1\.2\.3x",
    ),
    "currency signs": (
        lambda t: long_data(t.assign(quality="$" + t["price"].round(1).astype(str))),
        "should hold numbers",
    ),
    "missing user": (lambda t: long_data(changed(t, 9, user=np.nan)), r"'user' is missing"),
    "two users": (lambda t: long_data(changed(t, 9, user=77)), r"'user' differs between the rows of 1 of 600"),
    "unknown column": (lambda t: long_data(t, price="prise"), r"price= names the column 'prise'.*Did you mean 'price'"),
    "unknown outside": (lambda t: long_data(t, outside="none"), r"outside='none' is not among the items"),
    "no rows": (lambda t: long_data(t.iloc[:0]), "no rows"),
    "a path": (lambda t: long_data("choices.csv"), "read_table"),
    "negative weight": (lambda t: long_data(t.assign(w=t["case"] - 1), weight="w"), r"zero or more.*'w'.*case = 0"),
    "chosen unavailable": (
        lambda t: long_data(t.assign(on=t["case"] != 4), available="on"),
        r"unavailable by 'on'.*case = 4",
    ),
    "constant in case": (lambda t: long_data(t.assign(quality=t["user"])), r"'quality' never differs"),
    "collinear": (lambda t: long_data(t.assign(quality=3 * t["price"] + 1)), r"'price', 'quality' are collinear"),
    "like an intercept": (
        lambda t: long_data(t.assign(quality=t["item"] == "c")),
        r"'quality', 'intercept\[c\]' are collinear",
    ),
    "perfect dummy": (
        lambda t: long_data(t.assign(quality=t["chosen"] * (t["case"] < 5))),
        r"'quality' predicts.*prior",
    ),
    "never chosen": (
        lambda t: long_data(t[~t["case"].isin(t.query("item == 'a' and chosen == 1")["case"])]),
        "'a' is never chosen",
    ),
    "wide gap": (lambda t: wide_data(changed(widen(t), 7, **{"quality.c": np.nan})), r"case = 7\): see 'quality.c'"),
    "wide column absent": (
        lambda t: wide_data(widen(t).drop(columns="quality.c")),
        "quality of c, which has no column",
    ),
    "wide stray choice": (lambda t: wide_data(changed(widen(t), 7, pick="e")), r"'pick' holds 'e' in 1 of 600"),
    "wide wrong sep": (lambda t: wide_data(widen(t, "_")), "Check sep="),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data_are_refused_before_anything_compiles(table, name):
    build, message = BAD_DATA[name]
    with compilations() as seen, pytest.raises(DataError, match=message):
        MODEL.fit(build(table), "mle")
    assert not seen


BAD_MODELS = [
    (lambda: choice.Logit("price + qualty"), "Did you mean 'quality'"),
    (lambda: choice.Logit("price | quality"), r"'quality' differs between the rows"),
    (lambda: choice.Logit("price + log(quality)"), r"'log\(quality\)' is not finite"),
    (lambda: choice.Logit("price", base="z"), "base= names the item 'z'"),
    (lambda: choice.Logit("chosen ~ price"), "left-hand side"),
    (lambda: choice.Logit("price +"), "cannot be read"),
    (lambda: choice.NestedLogit("price", {"x": ["a", "b"], "y": ["c"]}), "'d' is in no nest"),
    (lambda: choice.NestedLogit("price", {"x": ["a", "b"], "y": ["b", "c", "d"]}), "'b' is listed more than once"),
    (lambda: choice.NestedLogit("price", {"x": list("abcd")}), "not all"),
    (lambda: choice.MixedLogit("price", {"price": "lognormall"}), "Did you mean 'lognormal'"),
    (lambda: choice.MixedLogit("price", {"quality": "normal"}), "random= names the coefficient 'quality'"),
    (
        lambda: choice.MixedLogit("price", {"price": "normal"}, demographics={"price": ["case"]}),
        "changes between the choices",
    ),
]


@pytest.mark.parametrize(("build", "message"), BAD_MODELS)
def test_bad_models_are_refused_before_anything_compiles(table, build, message):
    with compilations() as seen, pytest.raises(DataError, match=message):
        build().fit(long_data(table), "mle")
    assert not seen


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "nuts"}, "method='nuts'"), ({"chain": 2}, "Did you mean 'chains'"), ({"draws": 0}, "draws=")],
)
def test_bad_options_are_named(table, options, message):
    with pytest.raises(DataError, match=message):
        MODEL.fit(long_data(table), **options)


def test_an_unseen_category_or_item_is_never_read_as_the_base(table):
    table["size"] = np.random.default_rng(0).choice(["small", "medium", "large"], len(table))
    fit = choice.Logit("price + size").fit(long_data(table), "mle")
    assert {"size[T.medium]", "size[T.small]"} < set(fit.summary().index)
    with pytest.raises(DataError, match=r"'size' holds 'huge' in 1 of"):
        fit.predict(long_data(changed(table.copy(), 3, size="huge")))
    with pytest.raises(DataError, match="not fitted with 'e'"):
        fit.predict(long_data(changed(table.copy(), 3, item="e")))
    fewer = table[table["size"] != "large"]
    whole = fit.predict().to_numpy().ravel()[fewer.index]
    expected = whole / pd.Series(whole).groupby(fewer["case"].to_numpy()).transform("sum")
    predicted = fit.predict(long_data(fewer, chosen=None)).to_numpy().ravel()
    np.testing.assert_allclose(predicted[predicted > 0], expected)


def test_a_column_computed_from_price_is_pointed_out(table):
    with pytest.warns(StructuralWarning, match="'squared' looks computed from 'price'"):
        choice.Logit("price + squared").fit(long_data(table.assign(squared=table["price"] ** 2)), "mle")


def test_a_problem_too_large_for_memory_is_refused_with_its_size(table):
    with problems_allowed(), pytest.raises(DataError, match=r"would need about [\d,.]+ GB"):
        MIXED.fit(long_data(table), "mle", simulations=10**10)
    with pytest.raises(DataError, match=r"would need about [\d,.]+ GB"):
        MODEL.fit(long_data(table), draws=10**11)


def test_half_described_outside_goods_are_refused(table):
    with pytest.raises(DataError, match=r"only in the .* cases that chose it"):
        long_data(table[(table["item"] != "a") | (table["chosen"] == 1)], outside="a")
    with pytest.raises(DataError, match=r"'quality' is missing.*case = 2; item = 'a'"):
        MODEL.fit(long_data(changed(table.copy(), 8, quality=np.nan), outside="a"), "mle")
    with pytest.raises(DataError, match="outside='nope' is never chosen"):
        wide_data(widen(table), outside="nope")


def test_categorical_dtypes_of_numeric_roles_are_numbers(table):
    coded = long_data(table.astype({"chosen": "category", "price": "category"}))
    assert_same(estimates(coded), estimates(long_data(table)))


@pytest.mark.parametrize("formula", ["price + price^2", "price**2", "price / quality"])
def test_arithmetic_outside_a_function_is_refused(formula):
    with pytest.raises(DataError, match=r"Write I\("):
        choice.Logit(formula)
