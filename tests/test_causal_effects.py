"""Average effects against simulated truth, brute force and scikit-learn."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression
from sklearn.svm import SVC

import structural
from structural import DataError, causal, datasets
from structural.causal.adjustment.propensity import _times_matched
from structural.causal.learners import CrossFitter
from structural.numerics.balancing import balancing_weights
from structural.numerics.lasso import select_columns, solve_lasso
from structural.tables.sample import read_sample

X = [f"x{k}" for k in range(5)]
ROLES = {"outcome": "y", "treatment": "w", "covariates": X}
LINEAR_METHODS = [causal.ipw, causal.matching, causal.double_selection, causal.residual_balancing]


@pytest.fixture(scope="module")
def linear():
    return datasets.simulate_confounding(4000, 5, design="linear")


@pytest.fixture(scope="module")
def nonlinear():
    return datasets.simulate_confounding(4000, 5)


def assert_near(fit, truth, errors=3):
    assert abs(fit.estimate - truth) < errors * fit.std_error < 0.4


def quick(df, **options):
    return causal.aipw(df, **(ROLES | {"learner": "linear"} | options))


@given(st.integers(0, 1000), st.floats(0.01, 1.0), st.sampled_from([8, 60]))
def test_the_lasso_solver_equals_scikit_learn(seed, penalty, columns):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(40, columns)) + generator.normal(size=(40, 1))
    y = x[:, :3].sum(axis=1) + generator.normal(size=40)
    ours = solve_lasso(x.T @ x / 40, y @ x / 40, np.full(columns, penalty), np.zeros(columns))
    theirs = Lasso(penalty, fit_intercept=False, tol=1e-13, max_iter=10**6).fit(x, y).coef_
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_the_plug_in_lasso_keeps_the_signal_and_none_of_the_noise():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(300, 1000)) * generator.uniform(0.01, 100, 1000)
    y = (x / x.std(axis=0))[:, [3, 500]].sum(axis=1) + generator.normal(size=300)
    assert select_columns(x, y).tolist() == [3, 500]


def test_balancing_weights_solve_the_quadratic_programme():
    values, target = np.random.default_rng(1).normal(size=(25, 3)), np.array([0.8, -0.5, 0.2])
    gaps = np.c_[values - target, target - values]
    constraints = [
        {"type": "eq", "fun": lambda v: v[1:].sum() - 1},
        {"type": "ineq", "fun": lambda v: v[0] - v[1:] @ gaps},
    ]
    options = {"bounds": [(0, None)] * 26, "constraints": constraints, "method": "SLSQP", "tol": 1e-14}
    direct = minimize(lambda v: 0.3 * v[1:] @ v[1:] + 0.7 * v[0] ** 2, np.full(26, 0.04), **options).x[1:]
    np.testing.assert_allclose(balancing_weights(values, target, np.ones(25), 0.3), direct, atol=1e-5)


@given(st.integers(0, 1000), st.integers(1, 4))
def test_matching_with_ties_equals_brute_force(seed, neighbours):
    generator = np.random.default_rng(seed)
    (donors, seekers), (own, other) = 1.0 * generator.integers(12, size=(2, 15)), generator.uniform(0.5, 2, (2, 15))
    distances = np.abs(seekers[:, None] - donors)
    matched = distances <= np.sort(distances, axis=1)[:, [neighbours - 1]]
    expected = other / (matched @ own) @ matched
    np.testing.assert_allclose(_times_matched(donors, own, seekers, other, neighbours), expected, atol=1e-12)


@pytest.mark.parametrize("estimator", [causal.aipw, causal.outcome_model])
def test_the_defaults_remove_nonlinear_confounding_that_a_linear_model_leaves(nonlinear, estimator):
    assert_near(estimator(nonlinear, **ROLES), 1)
    assert quick(nonlinear).estimate > 1.8


def test_bart_recovers_the_effect(nonlinear):
    assert_near(causal.outcome_model(nonlinear.head(800), **ROLES, model="bart"), 1)


@pytest.mark.parametrize("estimator", [quick, causal.ipw, causal.matching, causal.residual_balancing])
@pytest.mark.parametrize("estimand", ["ate", "att", "atc"])
def test_each_estimand_is_recovered(linear, estimator, estimand):
    tilt = {"ate": None, "att": linear.propensity, "atc": 1 - linear.propensity}[estimand]
    assert_near(estimator(linear, **ROLES, estimand=estimand), np.average(linear.effect, weights=tilt))


def test_overlap_weights_balance_exactly_under_a_logit(linear):
    truth = np.average(linear.effect, weights=linear.propensity * (1 - linear.propensity))
    fit = causal.ipw(linear, **ROLES, estimand="overlap")
    np.testing.assert_allclose(fit.balance["after"], 0, atol=1e-8)
    for each in (fit, quick(linear, estimand="overlap"), causal.double_selection(linear, **ROLES)):
        assert_near(each, truth)


def test_aipw_survives_either_broken_model_but_not_both(linear):
    assert_near(quick(linear, learner=DummyRegressor(), treatment_learner="logit"), 1)
    assert_near(quick(linear, treatment_learner=DummyClassifier()), 1)
    assert quick(linear, learner=DummyRegressor(), treatment_learner=DummyClassifier()).estimate > 1.6


def test_our_linear_learners_equal_scikit_learns(linear):
    logit = LogisticRegression(C=np.inf, tol=1e-12, solver="newton-cholesky")
    df = linear.assign(mass=np.random.default_rng(0).uniform(0.2, 3, len(linear)))
    theirs = quick(df, learner=LinearRegression(), treatment_learner=logit, weight="mass")
    pd.testing.assert_frame_equal(quick(df, weight="mass").summary(), theirs.summary(), rtol=1e-6)


@pytest.mark.parametrize("estimand", ["ate", "att", "atc", "overlap"])
def test_the_error_of_ipw_is_that_of_an_infinitesimal_jackknife(linear, estimand):
    df = linear.head(600).assign(mass=1.0)
    fit = causal.ipw(df, **ROLES, estimand=estimand)
    for row in (0, 1, 2):
        nudged = causal.ipw(df.assign(mass=1 + 1e-4 * (df.index == row)), **ROLES, estimand=estimand, weight="mass")
        assert (nudged.estimate - fit.estimate) * 600 / 1e-4 == pytest.approx(fit.scores[row] - fit.estimate, rel=1e-3)


@pytest.mark.parametrize("estimator", [*LINEAR_METHODS, causal.aipw])
def test_more_covariates_than_rows(estimator):
    df = datasets.simulate_confounding(400, 500, design="linear", seed=3)
    options = {"learner": "lasso"} if estimator is causal.aipw else {}
    fit = estimator(df, outcome="y", treatment="w", covariates=list(df.columns[:500]), **options)
    assert abs(fit.estimate - 1) < 3 * fit.std_error < 0.6


def test_a_dose_and_several_arms():
    dose = datasets.simulate_effects(design="continuous", rows=4000, covariates=5)
    weights = (0.5 + dose.x3) ** 2
    assert_near(causal.partially_linear(dose, **ROLES, learner="lasso"), np.average(dose.effect, weights=weights))
    arms = datasets.simulate_effects(design="arms", rows=4000, covariates=5)
    table = quick(arms).summary()
    assert list(table.index) == ["w[b]", "w[c]"]
    assert (np.abs(table["estimate"] - arms[["effect_b", "effect_c"]].mean().to_numpy()) < 3 * table["std_error"]).all()


def test_known_propensities_and_a_binary_outcome(linear):
    bought = np.random.default_rng(0).random(len(linear)) < expit(linear.x0 + linear.w)
    df = linear.assign(y=np.where(bought, "Yes", "No"))
    assert_near(quick(df, propensity="propensity"), np.mean(expit(df.x0 + 1) - expit(df.x0)))
    plain = causal.aipw(linear, outcome="y", treatment="w")
    assert plain.estimate == pytest.approx(linear.groupby("w").y.mean().diff().iloc[1])


def test_copies_of_a_row_add_nothing_once_clustered(linear):
    df = linear.head(600).assign(id=np.arange(600), fold=np.arange(600) % 5)
    single, copied = quick(df, folds="fold"), quick(pd.concat([df] * 3), folds="fold", cluster="id")
    assert (copied.estimate, copied.std_error) == pytest.approx((single.estimate, single.std_error), rel=1e-3)


def test_repeated_splits_steady_the_estimate(linear):
    once, often = (np.std([quick(linear.head(500), seed=s, repeats=r).estimate for s in range(8)]) for r in (1, 16))
    assert often < once / 2


@given(st.sampled_from([quick, *LINEAR_METHODS]), st.integers(0, 100), st.floats(1e-3, 1e6))
def test_row_order_and_units_change_nothing(linear, estimator, seed, unit):
    df = linear.head(500)
    changed = df.sample(frac=1, random_state=seed).assign(y=lambda d: d.y * unit, x0=lambda d: d.x0 * unit)
    assert estimator(changed, **ROLES).estimate / unit == pytest.approx(estimator(df, **ROLES).estimate, rel=1e-4)


def test_sensitivity_bounds_hold_the_bias_of_a_real_omitted_confounder():
    generator = np.random.default_rng(0)
    x, hidden, noise, shock = generator.normal(size=(4, 20_000))
    dose = x + 0.5 * hidden + shock
    df = pd.DataFrame({"x": x, "w": dose, "y": dose + x + hidden + noise})
    fit = causal.partially_linear(df, outcome="y", treatment="w", covariates=["x"], learner="linear")
    # The confounder explains 0.25 / 1.25 of the dose, and 0.8 / 1.8 of what the dose leaves of the outcome.
    bound = fit.sensitivity(0.8 / 1.8, 0.2).summary().loc["lower_bound"]
    assert bound["lower"] < 1 < bound["upper"] < 1.05


def test_results_plot_open_in_arviz_and_survive_saving(linear, tmp_path):
    fit = quick(linear.assign(x4=np.where(linear.x4 > 0, "$a$", "b")))
    for result in (fit, fit.sensitivity()):
        structural.save(result, tmp_path / "result")
        pd.testing.assert_frame_equal(structural.load(tmp_path / "result").summary(), result.summary())
        assert len(az.summary(result.idata)) == len(result.summary())
    for figure in (fit.plot(), fit.plot_overlap(), fit.plot_balance(), fit.sensitivity().plot()):
        figure.canvas.draw()
    assert fit.balance["after"].abs().max() < 0.1 < fit.balance["before"].max()


def test_missing_values_are_refused_or_dropped_with_a_count(linear):
    df = linear.set_axis(np.arange(len(linear)) // 2)
    df = df.assign(x1=df.x1.where(np.arange(len(df)) >= 7))
    with pytest.raises(DataError, match="7 of 4,000 rows"):
        quick(df)
    fit = quick(df, missing="drop", propensity="propensity")
    assert "Dropped 7 rows" in fit.diagnostics()
    assert fit.estimate == quick(linear[7:], propensity="propensity").estimate


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"w": 1}, {}, "in every row"),
        ({"w": lambda d: d.x0}, {}, "use partially_linear"),
        ({"w": lambda d: d.x0 > 0}, {}, "No overlap"),
        ({"w": lambda d: d.index < 3}, {}, "only 3 rows"),
        ({"w": lambda d: pd.cut(d.x4, 3, labels=list("abc"))}, {"estimand": "att"}, "compares two arms"),
        ({"y": 2.0}, {}, "same in every row"),
        ({}, {"propensity": 1.0}, "chance above 0"),
        ({}, {"learner": "boosted"}, "not known"),
        ({}, {"learner": LinearRegression}, "an instance"),
        ({}, {"treatment_learner": SVC()}, "predicts class labels"),
        ({"g": lambda d: d.index % 3}, {"cluster": "g"}, "only 3 clusters"),
        ({"g": lambda d: d.index % 50, "f": lambda d: d.index % 3}, {"cluster": "g", "folds": "f"}, "cluster whole"),
    ],
)
def test_bad_input_is_named(linear, change, options, message):
    with pytest.raises(DataError, match=message), problems_allowed():
        quick(linear.head(500).assign(**change), **options)


def stores(count, dose):
    generator = np.random.default_rng(0)
    store, (x, shock, noise) = generator.integers(count, size=4000), generator.normal(size=(3, 4000))
    level = generator.normal(size=count)[store]
    w = level + x + shock if dose else 1.0 * (generator.logistic(size=4000) < 0.7 * level + x / 2)
    return pd.DataFrame({"store": pd.Categorical(store), "x": x, "w": w, "y": w + 2 * level + x + noise})


@pytest.mark.parametrize(
    ("estimator", "count", "dose", "cluster"),
    [
        *((each, 40, False, "store") for each in (causal.aipw, causal.ipw, causal.residual_balancing)),
        (causal.aipw, 200, False, None),
        *((each, 40, True, "store") for each in (causal.partially_linear, causal.double_selection)),
        *((each, 400, True, None) for each in (causal.partially_linear, causal.double_selection)),
    ],
)
def test_store_effects_are_removed_whole_even_when_errors_cluster_by_store(estimator, count, dose, cluster):
    options = {"learner": "lasso"} if estimator in (causal.aipw, causal.partially_linear) else {}
    roles = {"outcome": "y", "treatment": "w", "covariates": ["x", "store"], "cluster": cluster}
    assert_near(estimator(stores(count, dose), **roles, **options), 1)


def test_doubtful_designs_are_reported(linear):
    with pytest.raises(DataError, match="contradict propensity="):
        quick(linear.assign(reverse=1 - linear.propensity), propensity="reverse")
    with pytest.warns(match="has only 3 clusters"):
        causal.ipw(linear.assign(g=linear.index % 50, w=linear.index % 50 < 3), **ROLES, cluster="g")
    priced = linear.assign(w=10 * linear.x0 + np.random.default_rng(1).normal(size=len(linear)))
    with pytest.warns(match="% of the variance of 'w'"):
        assert_near(causal.double_selection(priced.assign(y=priced.w + linear.x0 + np.sin(linear.index)), **ROLES), 1)


def test_a_small_arm_borrows_the_confounders_that_all_arms_share():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((2000, 100))
    baseline, treated = 0.25 * x[:, :16].sum(axis=1), np.arange(2000) < 60
    table = pd.DataFrame(x).add_prefix("x").assign(w=treated, y=baseline + treated + generator.standard_normal(2000))
    sample = read_sample(table, outcome="y", treatment="w", covariates=list(table.columns[:100]))
    predicted = CrossFitter(sample, np.arange(2000) % 5, seed=0).by_arm("lasso", sample.outcome, sample.treatment)
    # Sixty rows alone cannot tell 16 faint columns from 84 others: they would leave most of a variance of 1.
    assert np.var(predicted[:, 1] - baseline) < 0.15
