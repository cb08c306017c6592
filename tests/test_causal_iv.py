"""Linear IV and LATE against written-out dummies, statsmodels and simulated truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from conftest import problems_allowed
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import structural
from structural import DataError, causal, datasets

FORMULA = "y ~ x + [d ~ z1 + z2]"


def simulated(rows=1500, strength=0.6, seed=0):
    generator = np.random.default_rng(seed)
    x, z1, z2, shock, noise = generator.normal(size=(5, rows))
    f, g, test = generator.integers([[30], [8], [60]], size=(3, rows))
    d = strength * (z1 + z2 + np.sin(test)) + x + np.sin(f) + shock
    y = 2 * d - x + np.cos(g) + shock + noise * (1 + np.abs(z1))
    mass = generator.integers(1, 4, rows)
    return pd.DataFrame({"y": y, "d": d, "x": x, "z1": z1, "z2": z2, "f": f, "g": g, "test": test, "mass": mass})


@pytest.fixture(scope="module")
def df():
    return simulated()


def same(first, second, rows=("d", "x"), columns=("estimate", "std_error")):
    first, second = (fit.summary().loc[list(rows), list(columns)] for fit in (first, second))
    pd.testing.assert_frame_equal(first, second, rtol=1e-7)


@pytest.mark.parametrize("method", ["2sls", "liml", "fuller"])
@pytest.mark.parametrize("weight", [None, "mass"])
def test_absorbed_effects_equal_written_out_dummies(df, method, weight):
    absorbed = causal.iv(df, FORMULA, absorb=["f", "g"], method=method, weight=weight)
    written = causal.iv(df, "y ~ x + C(f) + C(g) + [d ~ z1 + z2]", method=method, weight=weight)
    same(absorbed, written)
    pd.testing.assert_frame_equal(absorbed.first_stage, written.first_stage, rtol=1e-6)


@pytest.mark.parametrize("method", ["2sls", "liml"])
def test_categorical_instruments_as_codes_equal_written_out_ones(df, method):
    dummies = pd.get_dummies(df.test, prefix="t", drop_first=True)
    options = {"absorb": "f", "method": method, "weight": "mass"}
    coded = causal.iv(df, "y ~ x + [d ~ z1 + C(test)]", **options)
    written = causal.iv(df.join(dummies), f"y ~ x + [d ~ z1 + {' + '.join(dummies)}]", **options)
    same(coded, written)
    assert coded.first_stage["classical_f"].item() == pytest.approx(written.first_stage["classical_f"].item())
    assert coded.first_stage["effective_f"].item() == pytest.approx(written.first_stage["effective_f"].item(), rel=0.05)
    np.testing.assert_allclose(coded.anderson_rubin(), written.anderson_rubin(), atol=2 * coded.std_error)


@pytest.mark.parametrize("method", ["2sls", "gmm"])
def test_weights_give_the_estimate_of_repeated_rows(df, method):
    repeated = df.loc[df.index.repeat(df.mass)].reset_index()
    options = {"method": method, "covariance": "hc0"}
    same(causal.iv(df, FORMULA, weight="mass", **options), causal.iv(repeated, FORMULA, cluster="index", **options))


def test_hac_and_two_way_errors_equal_statsmodels(df):
    ols, timed = sm.OLS(df.y, sm.add_constant(df[["d", "x"]])), df.assign(t=df.index).sample(frac=1, random_state=0)
    hac = causal.iv(timed, "y ~ d + x", covariance="hac", period="t", lags=4)
    np.testing.assert_allclose(
        hac.std_errors, ols.fit(cov_type="HAC", cov_kwds={"maxlags": 4, "use_correction": True}).bse
    )
    two_way = causal.iv(df, "y ~ d + x", cluster=["f", "test"], covariance="hc0")
    options = {"groups": df[["f", "test"]].to_numpy(), "use_correction": False}
    np.testing.assert_allclose(two_way.std_errors, ols.fit(cov_type="cluster", cov_kwds=options).bse)


def test_a_weak_instrument_gets_an_unbounded_interval_by_default():
    with pytest.warns(match="are weak.*Anderson-Rubin"):
        fit = causal.iv(simulated(strength=0.0), "y ~ x + [d ~ z1]")
    assert fit.summary().loc["d", ["lower", "upper"]].tolist() == [-np.inf, np.inf]
    (panel,) = fit.plot().axes
    assert tuple(panel.collections[0].get_segments()[0][:, 0]) == panel.get_xlim()
    assert "inf" in fit.headline()[0]


def test_each_of_several_endogenous_terms_needs_an_instrument_of_its_own(df):
    # Both first stages look strong, but the instruments move the two terms together.
    twin = df.assign(e=df.d + np.random.default_rng(1).normal(size=len(df)))
    with pytest.warns(match="are weak"):
        fit = causal.iv(twin, "y ~ x + [d + e ~ z1 + z2]")
    assert (fit.first_stage["f"] > 100).all()
    assert np.isinf(fit.summary().loc[["d", "e"], "upper"]).all()
    apart = causal.iv(twin.assign(e=twin.e + df.z2), "y ~ x + [d + e ~ z1 + z2]")
    assert not apart.weak.any()
    np.testing.assert_allclose(
        apart.anderson_rubin(term="e")[0], apart.summary().loc["e", ["lower", "upper"]], atol=0.1
    )


def test_the_lasso_finds_the_instruments_and_controls_among_more_than_there_are_rows():
    df = simulated(300, strength=1.0)
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(300, 400))).add_prefix("n")
    formula = f"y ~ x + {' + '.join(noise.columns[:200])} + [d ~ z1 + z2 + {' + '.join(noise.columns[200:])}]"
    with pytest.raises(DataError, match="select="):
        causal.iv(df.join(noise), formula)
    same(causal.iv(df.join(noise), formula, select="both"), causal.iv(df, FORMULA))


def test_ab_tests_as_instruments_recover_the_effect_of_position():
    ads = datasets.simulate_ad_positions(60_000).query("brand == 0")
    fit = causal.iv(ads, "click ~ [position ~ test]", absorb="advertiser", method="liml")
    assert (np.abs(fit.values - [-0.10, -0.16]) < 3 * fit.std_errors).all()
    naive = causal.iv(ads, "click ~ position", absorb="advertiser")
    assert naive.values[1] < -0.16 - 5 * naive.std_errors[1]


def test_late_is_the_compliers_effect_when_the_instrument_depends_on_covariates():
    generator = np.random.default_rng(0)
    x, kind, noise = generator.normal(size=(3, 6000))
    z = 1.0 * (generator.random(6000) < expit(x))
    taken = np.where(np.abs(kind) < 0.7, z, kind > 0)
    df = pd.DataFrame({"x": x, "z": z, "w": taken, "y": x + kind + taken * np.where(np.abs(kind) < 0.7, 1, 3) + noise})
    roles = {"outcome": "y", "treatment": "w", "covariates": ["x"], "learner": "lasso"}
    fit = causal.late(df, instruments=["z"], **roles)
    assert (np.abs(fit.values - [1, 0.516, 0.516]) < 3 * fit.std_errors).all()
    itt = causal.aipw(df, **(roles | {"treatment": "z"}))
    assert fit.summary().loc["intention_to_treat", "estimate"] == pytest.approx(itt.estimate, abs=0.2 * itt.std_error)


def test_late_with_several_instruments_and_no_covariates_is_2sls(df):
    fit = causal.late(df, outcome="y", treatment="d", instruments=["z1", "z2"])
    assert fit.estimate == pytest.approx(causal.iv(df, "y ~ [d ~ z1 + z2]").estimate)


@given(st.sampled_from(["2sls", "liml", "gmm"]), st.integers(0, 100), st.floats(1e-6, 1e6))
def test_row_order_and_units_change_nothing(df, method, seed, unit):
    changed = df.sample(frac=1, random_state=seed).assign(
        z1=lambda d: d.z1 * unit, x=lambda d: d.x + 2000, f=lambda d: -d.f
    )
    same(*(causal.iv(each, FORMULA, method=method, cluster="f") for each in (df, changed)))


def test_small_integers_do_not_overflow(df):
    ages = df.assign(age=(20 + df.f).astype(np.int8))
    formula = "y ~ x + age + I(age**2) + age:g + [d ~ z1]"
    same(
        causal.iv(ages.astype({"g": np.int8}), formula),
        causal.iv(ages.astype(float), formula),
        rows=["I(age ** 2)", "age:g"],
    )


def test_dropped_terms_and_rows_are_named(df):
    with pytest.warns(match=r"Dropped 1 control \('size'\)"):
        fit = causal.iv(df.assign(size=df.f**2), "y ~ x + size + [d ~ z1 + z2]", absorb="f")
    same(fit, causal.iv(df, FORMULA, absorb="f"))
    gappy = df.assign(x=df.x.where(df.index >= 9), f=np.where(df.index == 20, 99, df.f))
    with pytest.raises(DataError, match="'x' in 9"):
        causal.iv(gappy, FORMULA)
    fit = causal.iv(gappy, FORMULA, absorb="f", missing="drop")
    assert "Dropped 9 of 1,500 rows" in fit.diagnostics()
    assert "Dropped 1 of 1,491 rows that are alone" in fit.diagnostics()


@pytest.mark.parametrize("formula", [FORMULA, "y ~ x + [d ~ C(test)]", "y ~ [d + x ~ z1 + z2]"])
def test_a_saved_fit_keeps_its_robust_sets(df, formula, tmp_path):
    with problems_allowed():
        fit = causal.iv(df, formula)
    structural.save(fit, tmp_path / "fit")
    loaded = structural.load(tmp_path / "fit")
    assert (loaded.anderson_rubin(0.9), repr(loaded)) == (fit.anderson_rubin(0.9), repr(fit))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x | d ~ z1", {}, "absorb="),
        ("y ~ x * [d ~ z1]", {}, "inside the brackets"),
        ("x + [d ~ z1]", {}, "should look like"),
        ("y ~ z1 + [d ~ z1]", {}, "both a control and an instrument"),
        ("y ~ d:x + [d ~ z1]", {}, "endogenous too"),
        ("y ~ [d + x ~ z1]", {}, "only 1 usable"),
        ("y ~ [d ~ I(2 * f)]", {"absorb": "f"}, r"only 0 usable.*I\(2 \* f\)"),
        ("y ~ [I(f / 3) ~ z1]", {"absorb": "f"}, "not identified"),
        ("y ~ [d ~ z3]", {}, "does not exist"),
        ("y ~ log(x) + [d ~ z1]", {}, "not finite"),
        ("y ~ I(__import__('os')) + [d ~ z1]", {}, "not allowed"),
        ("y ~ [d ~ C(test)]", {"method": "gmm"}, "GMM cannot"),
        (FORMULA, {"covariance": "hac"}, "needs period="),
        (FORMULA, {"covariance": "iid", "cluster": "f"}, "Choose one"),
    ],
)
def test_bad_input_is_named(df, formula, options, message):
    with pytest.raises(DataError, match=message):
        causal.iv(df, formula, **options)


def test_an_effect_that_rests_on_one_cluster_is_reported(df):
    with pytest.warns(match="rests on about 1 of the 30 clusters"):
        causal.iv(df.assign(after=(df.f == 0) & (df.g > 3)), "y ~ after", absorb=["f", "g"], cluster="f")
