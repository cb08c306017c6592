"""Forests against simulated truth, grf's answers, and their own definitions worked out the slow way."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import compilations, problems_allowed, shared_file
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from test_forests_scores import causal_reference

import structural
from structural import ConvergenceError, DataError, StructuralWarning, forests
from structural.datasets import simulate_effects
from structural.numerics import threads

X = [f"x{k}" for k in range(10)]
ROLES = {"outcome": "y", "covariates": X}
TREATED = ROLES | {"treatment": "w"}


def rmse(estimate, truth):
    return float(np.sqrt(np.mean((np.asarray(estimate) - np.asarray(truth)) ** 2)))


def covers(estimate, truth, row=0):
    found = estimate.summary(0.997).iloc[row]
    return found["lower"] < truth < found["upper"]


def split(design, seed=0):
    table = simulate_effects(design=design, rows=2500, seed=seed)
    return table[:2000], table[2000:]


@pytest.fixture(scope="module")
def data():
    return split("confounded")[0]


@pytest.fixture(scope="module")
def new():
    return split("confounded")[1]


@pytest.fixture(scope="module")
def fit(data):
    return forests.CausalForest(400).fit(data, **TREATED)


# grf 2.6.1 with its defaults on the same rows (benchmarks/forests_accuracy.py): RMSE and coverage over the seeds.
@pytest.mark.parametrize(
    ("design", "seeds", "error", "coverage"),
    [
        ("confounded", 2, 0.207, 0.787),
        ("no_effect", 2, 0.064, 0.988),
        ("discrete", 2, 0.189, 0.828),
        ("continuous", 2, 0.077, 0.853),
        ("arms", 3, 0.267, 0.831),
        ("instrument", 2, 0.351, 0.763),
    ],
)
def test_error_and_coverage_match_grf(design, seeds, error, coverage):
    grades = []
    for seed in range(seeds):
        train, test = split(design, seed)
        if design == "instrument":
            found = forests.InstrumentalForest().fit(train, instrument="z", **TREATED).predict(test)
        else:
            found = forests.CausalForest().fit(train, **TREATED).predict(test)
        truth = test.filter(like="effect").to_numpy().squeeze()
        covered = (found["lower"].to_numpy() < truth) & (truth < found["upper"].to_numpy())
        grades.append((rmse(found["estimate"], truth), covered.mean()))
    assert np.mean(grades, axis=0)[0] < 1.05 * error
    assert np.mean(grades, axis=0)[1] >= coverage


def test_average_effects_match_grf_on_the_401k_data():
    case, table = causal_reference("grf_ate_sipp"), pd.read_csv(shared_file("data/sipp1991_401k.csv"))
    roles = {"outcome": "net_tfa", "treatment": "e401", "covariates": case["columns"]["x"]}
    fit = forests.CausalForest(1000).fit(table.assign(inck=table["inc"] / 1000), **roles)
    for estimand in ("ate", "att", "overlap"):
        found, error = fit.average_effect(estimand), case["values"][f"{estimand}_se"]
        assert found.estimate == pytest.approx(case["values"][estimand], abs=0.5 * error)
        assert found.std_error == pytest.approx(error, rel=0.15)


def test_an_effect_is_the_regression_under_the_forest_weights(fit, data, new):
    w, y = data["w"] - fit.propensity[1], data["y"] - fit.expected_outcome
    for weights, found in [(fit.weights(new[:20]), fit.predict(new[:20])), (fit.weights()[:20], fit.predict()[:20])]:
        slopes = [np.polyfit(w, y, 1, w=np.sqrt(row))[0] for row in weights.toarray()]
        np.testing.assert_allclose(found["estimate"], slopes, rtol=1e-4)
    assert not weights.diagonal().any()


def test_intervals_from_leaf_averages_equal_those_from_the_neighbours(fit, new):
    flat = fit.predict(new[:20], linear=["x0"], penalty=1e12)
    pd.testing.assert_frame_equal(flat, fit.predict(new[:20]), rtol=1e-3)


def test_a_rows_own_cluster_has_no_say_in_its_estimate(data):
    table = data.assign(group=np.arange(2000) % 100)
    first = forests.RegressionForest(40).fit(table, cluster="group", **ROLES)
    table.loc[table["group"] == 7, "y"] += 64 * np.sign(table["y"] - table["y"].median())
    second = forests.RegressionForest(40).fit(table, cluster="group", **ROLES)
    own = (table["group"] == 7).to_numpy()
    assert first.weights()[own][:, own].nnz == 0
    assert rmse(first.predict()["estimate"][own], second.predict()["estimate"][own]) < 0.1


def test_leaves_are_filled_by_rows_that_did_not_choose_them(data):
    """On pure noise, a tree filled with the rows that grew it would predict their outcomes."""
    noise = data.assign(y=np.random.default_rng(0).standard_normal(2000))
    fit = forests.RegressionForest(200).fit(noise, **ROLES)
    assert fit.predict(split("confounded")[1])["estimate"].std() < 0.1
    assert all(np.bincount(fit._grove.members(trees).row)[1:].min() > 0 for trees in fit._grove.stands)


def test_results_depend_on_the_seed_alone(fit, data, monkeypatch):
    with ThreadPoolExecutor(5) as pool:
        monkeypatch.setattr(threads, "_pool", lambda _: pool)
        again = forests.CausalForest(400).fit(data.sample(frac=1, random_state=0), **TREATED)
        pd.testing.assert_frame_equal(again.predict().sort_index(), fit.predict(), rtol=1e-6)
        assert not forests.CausalForest(400).fit(data, seed=1, **TREATED).predict().equals(fit.predict())


@settings(max_examples=4)
@given(power=st.integers(-40, 40), labels=st.sampled_from([("control", "drug"), (False, True), ("no", "yes")]))
def test_units_and_labels_change_nothing(fit, data, power, labels):
    table = data.assign(y=data["y"] * 2.0**power, x0=1024 * data["x0"], w=np.array(labels)[data["w"].astype(int)])
    expected = forests.CausalForest(40).fit(data, **TREATED).predict()
    pd.testing.assert_frame_equal(forests.CausalForest(40).fit(table, **TREATED).predict() / 2.0**power, expected)


def test_other_trees_settings_and_rows_compile_nothing(fit, data, new):
    with compilations() as seen:
        forests.CausalForest(130, min_leaf=9, features_per_split=4).fit(data[:1500], **TREATED).predict(new[:3])
    assert not seen


def test_averages_subgroups_and_projections_cover_the_truth(fit, data):
    effect, high = data["effect"], data["x0"] > 0.5
    for estimand, rows in {"ate": effect > -9, "att": data["w"] == 1, "atc": data["w"] == 0}.items():
        assert covers(fit.average_effect(estimand), effect[rows].mean())
    groups = fit.average_effect(by=high)
    assert covers(groups.contrast({True: 1, False: -1}), effect[high].mean() - effect[~high].mean())
    assert len(groups.headline()) == 2
    assert fit.average_effect(subset=high).estimate == pytest.approx(groups.summary().loc[True, "estimate"])
    assert fit.average_effect().estimate == pytest.approx((fit.scores()[1] - fit.scores()[0]).mean())
    assert fit.average_effect().scores.mean() == pytest.approx(fit.summary().loc["ate", "estimate"])
    for estimand in ("ate", "overlap"):
        assert covers(fit.best_linear_projection(["x0"], estimand=estimand), np.polyfit(data["x0"], effect, 1)[0], 1)
    assert set(fit.importance().index[:2]) == {"x0", "x1"}


def test_heterogeneity_is_found_only_where_there_is_some(fit):
    null = forests.CausalForest(400).fit(split("no_effect")[0], **TREATED)
    assert fit.calibration().p_value < 1e-6 < 0.05 < null.calibration().p_value
    assert fit.calibration().summary()["estimate"].tolist() == pytest.approx([1, 1], abs=0.2)
    assert fit.rank_effect().p_value < 1e-6 and covers(null.rank_effect(), 0)


def test_the_rank_effect_is_the_area_under_its_definition(fit, data):
    priority = data["x0"].round(1)
    scores = fit.average_effect().scores
    ordered = scores.groupby(priority).transform("mean")[priority.sort_values(ascending=False).index].to_numpy()
    share = np.arange(1, 2001) / 2000
    curve, found = np.cumsum(ordered) / (2000 * share) - scores.mean(), fit.rank_effect(priority)
    assert found.values == pytest.approx([curve.mean(), np.mean(share * curve)], abs=1e-3)
    np.testing.assert_allclose(found.curve()["estimate"], curve[39::40], atol=1e-9)


@pytest.mark.parametrize(("design", "truth"), [("continuous", -0.01), ("arms", 0.0), ("instrument", 1.0)])
def test_other_treatments_have_doubly_robust_averages(design, truth):
    table = split(design)[0]
    if design == "instrument":
        fit = forests.InstrumentalForest(400).fit(table, instrument="z", **TREATED)
        assert covers(fit.average_effect("late"), truth) and not covers(fit.average_effect(), 1.8)
        assert fit.compliance.mean() == pytest.approx(table["w"][table["z"] == 1].mean(), abs=0.02)
    else:
        fit = forests.CausalForest(400).fit(table, **TREATED)
    assert covers(fit.average_effect(), truth) and fit.average_effect().std_error < 0.1


def test_linear_confounding_in_several_covariates_leaves_no_bias(data):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((2000, 10)), columns=X)
    quality = table["x0"] + table["x1"] + table["x2"]
    table["w"] = 10 + 0.5 * quality + rng.standard_normal(2000)
    fit = forests.CausalForest(400).fit(table.assign(y=3 * quality - table["w"] + rng.normal(size=2000)), **TREATED)
    assert covers(fit.average_effect(), -1) and fit.average_effect().std_error < 0.03
    assert fit.calibration().p_value > 0.05


def test_a_dose_whose_variance_jumps_with_its_effect_leaves_no_bias():
    """The outcome has little noise, so that a bias of a fiftieth of the effect shows."""
    errors = []
    for rng in np.random.default_rng(0).spawn(4):
        table = pd.DataFrame(rng.standard_normal((2000, 10)), columns=X)
        effect, spread = np.where(table["x0"] > 0, [[-1.0], [2.0]], [[-3.0], [0.5]])
        table["w"] = 10 + spread * rng.standard_normal(2000)
        table["y"] = effect * (table["w"] - 10) + 0.3 * rng.standard_normal(2000)
        errors.append(forests.CausalForest(200).fit(table, **TREATED).average_effect().estimate - effect.mean())
    assert abs(np.mean(errors)) < 0.02


def test_a_constant_added_to_the_effect_is_found_in_full(fit, data):
    larger = forests.CausalForest(400).fit(data.assign(y=data["y"] + 10 * data["w"]), **TREATED)
    np.testing.assert_allclose(larger.summary()["estimate"] - 10, fit.summary()["estimate"], atol=0.005)


def test_two_numbers_are_arms_once_the_control_is_named(fit, data):
    coded = forests.CausalForest(400).fit(data.assign(w=20 - 10 * data["w"]), control=20, **TREATED)
    pd.testing.assert_frame_equal(coded.summary(), fit.summary())


def test_clusters_widen_errors_and_weights_change_the_population(data):
    copies = pd.concat([data[:500]] * 4).rename_axis("person").reset_index()
    once = forests.CausalForest(200).fit(data[:500], **TREATED).average_effect()
    clustered = forests.CausalForest(200).fit(copies, cluster="person", **TREATED).average_effect()
    assert clustered.std_error == pytest.approx(once.std_error, rel=0.25)
    table = data.assign(y=data["y"] + 3 * data["w"] * (data.index % 2), n=1 + 8 * (data.index % 2))
    weighted = forests.CausalForest(200).fit(table, weight="n", **TREATED)
    assert covers(weighted.average_effect(), data["effect"].mean() + 2.7)
    assert weighted.predict()["estimate"].mean() == pytest.approx(data["effect"].mean() + 2.7, abs=0.25)


def test_missing_values_and_categories_are_used_as_they_are(data, tmp_path):
    rng = np.random.default_rng(0)
    shop, gone = rng.integers(40, size=2000), rng.random(2000) < 0.2
    truth = 3.0 * (shop % 2) + 3.0 * (gone | (data["x0"] > 0.7))
    table = data.assign(x0=data["x0"].mask(gone), x1=[f"shop {k}" for k in shop], x2=[f"id {k}" for k in range(2000)])
    fit = forests.RegressionForest(200).fit(table.assign(y=truth + rng.standard_normal(2000)), **ROLES)
    assert rmse(fit.predict()["estimate"], truth) < 0.3 and fit.importance()["x2"] < 0.05
    structural.save(fit, tmp_path / "fit")
    assert structural.load(tmp_path / "fit").predict(table[:50]).equals(fit.predict(table[:50]))
    with pytest.warns(StructuralWarning, match="'x3' had no missing values"):
        assert fit.predict(table[:50].assign(x3=np.nan)).notna().all(axis=None)


def test_many_features_are_sampled_at_each_split():
    table = simulate_effects(design="randomized", covariates=120)
    fit = forests.CausalForest(200).fit(table, **TREATED | {"covariates": table.columns[119::-1]}, propensity=0.5)
    assert set(fit.importance().index[:2]) == {"x0", "x1"}
    assert rmse(fit.predict()["estimate"], table["effect"]) < 0.6 * table["effect"].std()


def test_local_linear_beats_the_plain_forest_on_a_smooth_signal():
    train, test = split("smooth")
    fit = forests.RegressionForest(400).fit(train, **ROLES)
    plain = rmse(fit.predict(test)["estimate"], test["mean"])
    assert plain < 1.05 * 2.059  # grf
    assert rmse(fit.predict(test, linear=X[:5])["estimate"], test["mean"]) < 0.9 * plain
    train, test = (table.assign(effect=6 * table["x0"] + 4 * table["x1"]) for table in split("no_effect"))
    fit = forests.CausalForest(400).fit(train.assign(y=train["y"] + (train["w"] - 0.5) * train["effect"]), **TREATED)
    errors = [rmse(fit.predict(test, linear=linear)["estimate"], test["effect"]) for linear in (["x0", "x1"], False)]
    assert errors[0] < 0.6 * errors[1]


def test_quantiles_follow_a_change_in_spread():
    train, test = split("spread")
    fit, levels = forests.QuantileForest(400).fit(train, **ROLES), [0.1, 0.5, 0.9]
    truth = test[["mean"]].to_numpy() + test[["scale"]].to_numpy() * norm.ppf(levels)
    found = fit.predict(test)
    assert rmse(found["estimate"], truth) < 0.25
    assert np.mean((found["lower"] < truth) & (truth < found["upper"])) > 0.9
    weights = fit.weights(test[:1]).toarray()[0]
    expected = np.quantile(train["y"], 0.25, weights=weights, method="inverted_cdf")
    assert fit.predict(test[:1], quantiles=0.25)["estimate"].item() == expected
    with pytest.warns(StructuralWarning, match="beyond the quantiles 0.9999"):
        fit.predict(test[:1], quantiles=0.9999)


def test_class_probabilities_sum_to_one_and_follow_the_truth():
    train, test = split("arms")
    found = forests.ProbabilityForest(200).fit(train, outcome="w", covariates=X).predict(test)["estimate"]
    np.testing.assert_allclose(found.sum(axis=1), 1, atol=1e-5)
    assert rmse(found, np.c_[0.2 + 0.3 * test["x2"], 0.55 - 0.3 * test["x2"], np.full(500, 0.25)]) < 0.06


def demand(parameters, row):
    residual = row["units"] - jnp.exp(parameters["level"] + parameters["slope"] * row["price"])
    return residual, residual * row["price"]


def test_a_users_moment_recovers_a_poisson_slope_and_loads_with_its_function(data, new, tmp_path):
    rng = np.random.default_rng(0)
    price = rng.uniform(-1, 1, 2000)
    table = data.assign(price=price, units=rng.poisson(np.exp(3 - (0.5 + (data["x0"] > 0.5)) * price)))
    model = forests.MomentForest(100, moment=demand, parameters=["level", "slope"], targets=["slope"])
    fit = model.fit(table, columns=["units", "price"], covariates=X)
    found = fit.predict(new[:100])
    assert np.median(np.abs(found["estimate"]["slope"] + 0.5 + (new["x0"][:100] > 0.5))) < 0.05
    structural.save(fit, tmp_path / "fit")
    assert structural.load(tmp_path / "fit", model=demand).predict(new[:100]).equals(found)
    with pytest.raises(DataError, match="model=moment"):
        structural.load(tmp_path / "fit").predict(new)
    with pytest.raises(DataError, match="reads 'price'"):
        model.fit(table, columns=["units"], covariates=X)
    with pytest.raises(ConvergenceError, match="no root"):
        model.fit(table.assign(units=-1.0), columns=["units", "price"], covariates=X)


def test_tuning_repairs_poor_settings(data, new):
    model = forests.CausalForest(200, min_leaf=80)
    plain, tuned = model.fit(data, **TREATED), model.fit(data, tune=True, **TREATED)
    assert tuned.model.min_leaf < 20 and "Tuning chose" in tuned.diagnostics()
    assert rmse(tuned.predict(new)["estimate"], new["effect"]) < 0.6 * rmse(
        plain.predict(new)["estimate"], new["effect"]
    )


def test_a_saved_forest_is_small_and_answers_alike(fit, new, tmp_path):
    structural.save(fit, tmp_path / "fit")
    loaded = structural.load(tmp_path / "fit")
    assert (tmp_path / "fit").stat().st_size < 400_000
    assert loaded.predict(new).equals(fit.predict(new)) and loaded.summary().equals(fit.summary())
    assert loaded.idata.posterior["estimate"].mean() == pytest.approx(fit.average_effect().estimate, abs=0.01)
    assert "400 trees" in repr(loaded) and len(loaded.plot().axes) == 2 and fit.rank_effect("x0").plot().axes


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda t: t.assign(w=1), {}, "'w' is 1 in every row"),
        (lambda t: t.assign(w=t.x0 > 0.5), {}, "No overlap.*'w'"),
        (lambda t: t.assign(w=3 * t.x0), {}, "No overlap.*'w'"),
        (lambda t: t.assign(w=t.index < 3), {}, "'w' is 1 in too few rows"),
        (
            lambda t: t.assign(x4=np.where(t.index == 5, np.inf, t.x4)),
            {},
            r"'x4' is infinite in 1 of 2,000 rows \(row 5",
        ),
        (lambda t: t.assign(y=t.y.mask(t.index < 2)), {}, "'y' is missing or infinite in 2 of"),
        (lambda t: t[:60], {}, "too few rows for min_leaf=5: 60, where a tree needs 80"),
        (lambda t: t.assign(g=t.index % 3), {"cluster": "g"}, "'g' has 3 clusters"),
        (lambda t: t, {"propensity": 1.5}, "propensity= is impossible"),
        (lambda t: t, {"propensity": 0.8}, "contradict propensity=: 'w' = 1 has a mean of 0.[45]"),
        (lambda t: t.assign(e=1 - t.propensity), {"propensity": "e"}, "does not rise in step"),
        (lambda t: t.assign(w=np.where(t.w, "blue", "red")), {"propensity": 0.5}, "Name it with control="),
        (lambda t: t.assign(w=t.w + 1), {}, "'w' holds only 1.0, 2.0.*control="),
        (lambda t: t.assign(arm=t.w, decision=0, **{"propensity[1]": 0.5}), {"treatment": "arm"}, "a bandit's log"),
        (lambda t: t, {"covariates": []}, "covariates="),
        (lambda t: t, {"seed": -1}, "seed="),
    ],
)
def test_bad_tables_are_refused_by_name(data, change, options, words):
    with pytest.raises(DataError, match=words):
        forests.CausalForest(200).fit(change(data), **TREATED | options)


def test_bad_questions_are_refused_by_name(fit, data, new):
    for call, words in [
        (lambda: fit.predict(new.drop(columns=["x3", "x7"])), "lacks the covariates 'x3', 'x7'"),
        (lambda: fit.predict(new[["x1", "x0", *X[2:]]]), "'x1', 'x0' are not in the order"),
        (lambda: fit.predict(new.assign(x2=-np.inf)), "'x2' is infinite"),
        (lambda: fit.average_effect("late"), "estimand='late' is not known"),
        (lambda: fit.average_effect(subset=data["w"] == 1), "'w' does not vary"),
        (lambda: fit.average_effect(subset=(data["x0"] > 0.5)[::-1]), "not indexed as the training table"),
        (lambda: fit.average_effect(by="x0"), "2,000 groups"),
        (lambda: fit.rank_effect(fit.predict()["estimate"]), "own out-of-bag estimate"),
        (lambda: forests.CausalForest(sample_fraction=0.9), "sample_fraction="),
        (lambda: forests.QuantileForest(quantiles=[10, 90]), "between 0 and 1"),
    ]:
        with pytest.raises(DataError, match=words):
            call()


def test_without_overlap_only_the_supported_averages_are_given(data):
    with pytest.warns(StructuralWarning, match="No overlap"):
        fit = forests.CausalForest(200).fit(data.assign(w=data["w"] * (data["x3"] > 0.6)), **TREATED)
    with pytest.raises(DataError, match=r"No overlap: [\d,]+ of 2,000 rows.*estimand='att'"):
        fit.average_effect()
    assert fit.summary().index.tolist() == ["att", "overlap"]


def test_a_weak_instrument_is_a_problem(data):
    with problems_allowed():
        fit = forests.InstrumentalForest(100).fit(data.assign(z=data.index % 2), instrument="z", **TREATED)
        assert "weak instrument" in fit.diagnostics().problems[0]
        assert not fit.average_effect("late").diagnostics().ok
