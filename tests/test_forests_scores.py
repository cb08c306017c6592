"""The estimate, the column reader and the doubly robust scores, against closed forms and a peer's answers."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import shared_file
from scipy import optimize, special, stats

import structural
from structural import DataError, scores
from structural.results.estimate import Estimate
from structural.tables.sample import read_sample


def causal_reference(name):
    return next(case for case in json.loads(shared_file("reference/causal.json").read_text()) if case["id"] == name)


@pytest.fixture
def estimate():
    return Estimate(description="Two", names=("a", "b"), values=[1.0, 3.0], covariance=[[4, 1], [1, 1]], main=1)


def test_an_estimate_reports_its_headline_contrasts_and_joint_test(estimate):
    assert (estimate.estimate, estimate.std_error) == (3.0, 1.0)
    assert estimate.summary(0.9).loc["a", "upper"] == pytest.approx(stats.norm(1, 2).ppf(0.95))
    gap = estimate.contrast({"b": 1, "a": -1})
    assert (gap.estimate, gap.std_error) == pytest.approx((2.0, np.sqrt(3)))
    wald = estimate.values @ np.linalg.solve(estimate.covariance, estimate.values)
    assert estimate.joint_p_value() == pytest.approx(stats.chi2(2).sf(wald))
    assert estimate.joint_p_value("b") == pytest.approx(estimate.p_value)


def test_an_estimate_opens_in_arviz_plots_and_survives_saving(estimate, tmp_path):
    draws = estimate.idata.posterior["estimate"].to_numpy().reshape(-1, 2)
    np.testing.assert_allclose(np.cov(draws.T), estimate.covariance, rtol=0.1)
    assert [label.get_text() for label in estimate.plot().axes[0].get_yticklabels()] == ["a", "b"]
    structural.save(estimate, tmp_path / "saved")
    pd.testing.assert_frame_equal(structural.load(tmp_path / "saved").summary(), estimate.summary())


@pytest.fixture
def frame():
    columns = {"y": [1, 2, 3, 5], "w": ["pill", "Control", "jab", "pill"], "x": [0.5, np.nan, 1, 2]}
    return pd.DataFrame(columns | {"city": ["b", "a", "b", None], "n": [1, 1, 2, 4], "on": ["yes", "no", "no", "yes"]})


def test_columns_become_arrays(frame):
    sample = read_sample(frame, outcome="y", treatment="w", covariates=["x", "city"], weight="n", missing="keep")
    assert sample.treatment.arms == ("Control", "jab", "pill")
    np.testing.assert_array_equal(sample.treatment.values, [2, 0, 1, 2])
    np.testing.assert_array_equal(sample.features, [[0.5, 1], [np.nan, 0], [1, 1], [2, np.nan]])
    np.testing.assert_array_equal(sample.weights, [0.5, 0.5, 1, 2])
    assert sample.covariates.indicators(sample.features)[1] == ["x", "city[b]"]
    assert read_sample(frame, outcome="y", treatment="on").treatment.binary
    assert read_sample(frame, outcome="y", treatment="n").treatment.arms is None
    assert read_sample(frame, outcome="y", treatment="n", control=2).treatment.arms == (2, 1, 4)
    assert read_sample(frame, outcome="y", covariates=["x", "city"], missing="drop").dropped == 2


@pytest.mark.parametrize(
    ("changes", "roles", "words"),
    [
        ({}, {"covariates": ["x"]}, "'x' is missing or infinite in 1 of 4 rows"),
        ({"x": np.inf}, {"covariates": ["x"], "missing": "keep"}, "'x' is infinite"),
        ({"w": 1}, {"treatment": "w"}, "'w' is 1 in every row"),
        ({}, {"treatment": "w", "covariates": ["w"]}, "both treatment= and covariates="),
        ({}, {"covariates": ["cty"]}, "Did you mean 'city'"),
        ({"n": -1}, {"weight": "n"}, "'n' is negative"),
        ({"n": 1}, {"cluster": "n"}, "one cluster"),
    ],
)
def test_bad_columns_are_named(frame, changes, roles, words):
    with pytest.raises(DataError, match=words):
        read_sample(frame.assign(**changes), outcome="y", **roles)


def cross_fitted(x, target, among, logit=False):
    def fit(x, y):
        if not logit:
            return np.linalg.lstsq(x, y)[0]
        return optimize.root(lambda b: x.T @ (y - special.expit(x @ b)), np.zeros(x.shape[1]), tol=1e-12).x

    fold, index = np.arange(len(x)) % 5, np.zeros(len(x))
    for held in range(5):
        index[fold == held] = x[fold == held] @ fit(x[among & (fold != held)], target[among & (fold != held)])
    return special.expit(index) if logit else index


def test_scores_match_doubleml_on_the_401k_data():
    case, table = causal_reference("aipw_sipp"), pd.read_csv(shared_file("data/sipp1991_401k.csv"))
    x = np.c_[np.ones(len(table)), stats.zscore(table.assign(inck=table.inc)[case["columns"]["x"]])]
    y, z, w = (table[name].to_numpy(float) for name in ("net_tfa", "e401", "p401"))
    predicted = np.c_[cross_fitted(x, y, z == 0), cross_fitted(x, y, z == 1)]
    propensity = cross_fitted(x, z, z >= 0, logit=True)
    take_up = np.c_[np.zeros(len(x)), cross_fitted(x, w, z == 1, logit=True)]
    expected = {name: case["values"][name] for name in ("ate", "att")} | {
        "late": causal_reference("late_sipp")["values"]
    }
    found = {name: scores.binary_score(y, z, predicted, propensity, name) for name in ("ate", "att")}
    for name, score in (found | {"late": scores.late_score(y, w, z, predicted, take_up, propensity)}).items():
        result = scores.average(score).to_estimate(name, [name])
        assert (result.estimate, result.std_error) == pytest.approx((expected[name]["estimate"], expected[name]["se"]))


@pytest.mark.parametrize("broken", ["outcome", "propensity"])
@pytest.mark.parametrize("estimand", ["ate", "att", "atc"])
def test_either_nuisance_may_be_wrong(broken, estimand):
    rng = np.random.default_rng(0)
    x = rng.random(200_000)
    propensity, predicted = 0.2 + 0.6 * x, np.c_[3 * x, 5 * x]
    w = 1.0 * (rng.random(x.size) < propensity)
    y = 3 * x + 2 * x * w + rng.standard_normal(x.size)
    nuisances = (0 * predicted, propensity) if broken == "outcome" else (predicted, np.full(x.size, 0.5))
    result = scores.average(scores.binary_score(y, w, *nuisances, estimand)).to_estimate("", ["w"])
    assert result.estimate == pytest.approx({"ate": 1.0, "att": 1.2, "atc": 0.8}[estimand], abs=3 * result.std_error)


def test_copies_of_a_row_in_one_cluster_add_no_precision():
    values = np.random.default_rng(0).standard_normal(50)
    result = scores.average(scores.Score(values.repeat(3)), clusters=np.arange(50).repeat(3)).to_estimate("", ["m"])
    assert (result.std_error, result.degrees_of_freedom) == (pytest.approx(stats.sem(values)), 49)


def test_the_projection_has_jackknife_errors():
    rng = np.random.default_rng(0)
    x, y = np.c_[np.ones(30), rng.random(30)], rng.standard_normal(30)
    result = scores.project(y, x, ["one", "x"]).to_estimate("", ["one", "x"])
    moves = np.array([np.linalg.lstsq(np.delete(x, i, 0), np.delete(y, i))[0] for i in range(30)]) - result.values
    np.testing.assert_allclose(result.covariance, moves.T @ moves)


def test_overlap_depends_on_the_estimand():
    propensity = np.r_[np.full(900, 1e-5), np.full(100, 0.5)]
    treated = np.r_[np.zeros(950), np.ones(50)]
    arguments = np.c_[1 - propensity, propensity], np.c_[1 - treated, treated], (0, 1)
    with pytest.raises(DataError, match=r"No overlap: 900 of 1,000 rows.*estimand='att'"):
        scores.check_overlap(*arguments)
    assert not any(scores.check_overlap(*arguments, estimand)[1].problem for estimand in ("att", "overlap"))


@pytest.mark.parametrize(
    ("labels", "control"),
    [("coupon,none", "none"), ("treated,untreated", "untreated"), ("ad,no_ad", "no_ad"), ("A,holdout,B", "holdout")],
)
def test_a_label_that_reads_like_a_control_is_one(labels, control):
    treatment = read_sample(pd.DataFrame({"w": labels.split(","), "y": 1}), outcome="y", treatment="w").treatment
    assert treatment.arms[0] == control and not treatment.control_guessed


def test_each_estimate_counts_its_own_clusters():
    rng, clusters = np.random.default_rng(0), np.arange(400) % 40
    values, few = rng.standard_normal(400) + rng.standard_normal(40)[clusters], clusters < 3
    both = scores.average(scores.Score(values), np.c_[few, ~few], clusters).to_estimate("", ["few", "many"])
    alone = scores.average(scores.Score(values[few]), clusters=clusters[few]).to_estimate("", ["few"])
    assert both.summary().iloc[0].tolist() == pytest.approx(alone.summary().iloc[0].tolist())
    assert "only 3 clusters" in both.diagnostics().problems[0]

    x = np.c_[np.ones(400), few]
    result = scores.project(values, x, ["one", "few"], clusters=clusters).to_estimate("", ["one", "few"])
    moves = np.array([np.linalg.lstsq(x[clusters != g], values[clusters != g])[0] for g in range(40)]) - result.values
    assert result.std_errors[1] == pytest.approx(np.linalg.norm(moves[:, 1]), rel=0.02)
    assert "'few'" in result.diagnostics().problems[0]
