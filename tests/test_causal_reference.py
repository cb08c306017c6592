"""Average effects and linear IV beside DoubleML, linearmodels, ivmodels and pyfixest."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed, shared_file

from structural import DataError, causal

IV_CASES = [
    *("card_nearc4", "card_nearc2_weak", "card_both", "card_three_endogenous"),
    *("cigarettes_1995", "fertility", "ak80_3", "ak80_30"),
]


@functools.cache
def case(name):
    return next(case for case in json.loads(shared_file("reference/causal.json").read_text()) if case["id"] == name)


@functools.lru_cache(maxsize=2)
def table(recipe):
    """Each case carries the statements that load its data."""
    names = {"np": np, "pd": pd, "DATA": shared_file("data")}
    exec(recipe, names)
    return names["df"].assign(fold=np.arange(len(names["df"])) % 5)


def loaded(name):
    found = case(name)
    return table(found["data"]["python"]), found["columns"], found["values"]


def roles(columns):
    return {"outcome": columns["y"], "treatment": columns["treatment"], "covariates": columns["x"]}


def formula(columns):
    controls, endogenous, instruments = (" + ".join(columns[key]) for key in ("exogenous", "endogenous", "instruments"))
    return f"{columns['y']} ~ {controls} + [{endogenous} ~ {instruments}]"


def assert_rows(fit, column, expected, rtol=1e-7):
    found = fit.summary()[column].rename({"intercept": "const"})
    np.testing.assert_allclose(found[list(expected)], list(expected.values()), rtol=rtol)


def assert_set(found, expected):
    np.testing.assert_allclose(found, np.array(expected, float), atol=1e-5)


@pytest.mark.parametrize("name", ["aipw_k401", "aipw_nsw", "aipw_sipp"])
@pytest.mark.parametrize("estimand", ["ate", "att"])
def test_aipw_equals_doubleml(name, estimand):
    df, columns, values = loaded(name)
    fit = causal.aipw(df, **roles(columns), estimand=estimand, learner="linear", folds="fold")
    assert (fit.estimate, fit.std_error) == pytest.approx(
        (values[estimand]["estimate"], values[estimand]["se"]), rel=1e-6
    )
    assert fit.scores.mean() == pytest.approx(fit.estimate)
    if estimand == "ate" and (bounds := values.get("ate_sensitivity_cf_y_0.03_cf_d_0.03_rho_1")):
        sensitivity = fit.sensitivity(0.03, 0.03)
        assert sensitivity.summary()["estimate"].tolist() == pytest.approx([bounds["lower"], bounds["upper"]], rel=1e-6)
        # DoubleML finds this value with a bounded search whose tolerance is 1e-5.
        assert sensitivity.robustness_value() == pytest.approx(bounds["robustness_value"], abs=1e-5)


@pytest.mark.parametrize("learner", ["auto", "linear"])
def test_nsw_with_survey_controls_has_no_ate_but_has_an_att(learner):
    df, columns, values = loaded("aipw_nsw_cps")
    with pytest.raises(DataError, match=r"No overlap: [\d,]+ of 16,177 rows.*estimand='att'"):
        causal.aipw(df, **roles(columns), learner=learner)
    fit = causal.aipw(df, **roles(columns), estimand="att", learner=learner, folds="fold")
    if learner == "linear":
        # The reference's other value raises small propensities to 0.01, which the effect on the treated does not need.
        unclipped = values["clip_1e-6"]["att"]
        assert (fit.estimate, fit.std_error) == pytest.approx((unclipped["estimate"], unclipped["se"]), rel=1e-5)
    assert abs(fit.estimate - case("aipw_nsw")["values"]["difference_in_means"]) < fit.std_error


@pytest.mark.parametrize("estimator", [causal.ipw, causal.matching, causal.residual_balancing, causal.outcome_model])
def test_no_method_gives_an_ate_for_nsw_with_survey_controls(estimator):
    df, columns, _ = loaded("aipw_nsw_cps")
    with pytest.raises(DataError, match="No overlap"):
        estimator(df, **roles(columns))


def test_default_learners_agree_with_boosting_on_the_401k_data():
    df, columns, values = loaded("aipw_late_sipp_boosted")
    shared = {"outcome": "net_tfa", "covariates": columns["x"]}
    fits = {
        "ate": causal.aipw(df, treatment="e401", **shared),
        "late": causal.late(df, treatment="p401", instruments=["e401"], **shared),
    }
    for name, fit in fits.items():
        assert abs(fit.estimate - values[name]["estimate"]) < 0.75 * values[name]["se"]
        assert fit.std_error == pytest.approx(values[name]["se"], rel=0.25)


@pytest.mark.parametrize("name", ["plr_k401", "plr_sipp"])
def test_the_partially_linear_model_equals_doubleml(name):
    df, columns, values = loaded(name)
    fit = causal.partially_linear(df, **roles(columns), learner="linear", folds="fold")
    assert (fit.estimate, fit.std_error) == pytest.approx((values["estimate"], values["se"]), rel=1e-6)


@pytest.mark.parametrize("name", ["late_card", "late_k401", "late_sipp"])
def test_late_equals_doubleml(name):
    df, columns, values = loaded(name)
    fit = causal.late(df, **roles(columns), instruments=[columns["instrument"]], learner="linear", folds="fold")
    assert (fit.estimate, fit.std_error) == pytest.approx((values["estimate"], values["se"]), rel=1e-6)
    np.testing.assert_allclose(fit.anderson_rubin(), values["weak_iv_robust_95"], rtol=1e-6)
    plain = causal.late(df, outcome=columns["y"], treatment=columns["treatment"], instruments=columns["instrument"])
    assert plain.estimate == pytest.approx(values["wald_no_covariates"], rel=1e-6)


@pytest.mark.parametrize("name", IV_CASES)
def test_linear_iv_equals_linearmodels_and_ivmodels(name):
    df, columns, values = loaded(f"iv_{name}")
    with problems_allowed():
        fit = functools.partial(causal.iv, df, formula(columns))
        robust, classical = fit(), fit(covariance="iid")
        assert_rows(robust, "estimate", values["coef"])
        assert_rows(robust, "std_error", values["se_hc1"])
        assert_rows(classical, "std_error", values["se_iid"])
        assert robust.estimate == pytest.approx(values["coef"][columns["endogenous"][0]])
        if strength := values.get("first_stage_F"):
            found = robust.first_stage.iloc[0][["classical_f", "f", "effective_f"]].tolist()
            assert found == pytest.approx([strength[key] for key in ("iid", "hc1", "effective_hc1")], rel=1e-7)
        if sets := values.get("anderson_rubin_iid"):
            assert_set(classical.anderson_rubin(), sets["set95_F"])
        if sets := values.get("anderson_rubin_hc1"):
            assert_set(robust.anderson_rubin(), sets["set95"])
        if expected := values.get("liml"):
            liml = fit(method="liml", covariance="iid")
            assert liml.kappa == pytest.approx(expected["kappa"], rel=1e-10)
            assert_rows(liml, "estimate", expected["coef"])
            assert_rows(liml, "std_error", expected["se_iid"])
        if expected := values.get("gmm_two_step"):
            gmm = fit(method="gmm", covariance="hc0")
            assert_rows(gmm, "estimate", expected["coef"])
            assert_rows(gmm, "std_error", expected["se_hc0"])
            assert_rows(fit(method="fuller"), "estimate", values["fuller1"]["coef"])
            assert gmm.overidentification[0] == pytest.approx(expected["hansen_J"], rel=1e-7)
            assert classical.overidentification[0] == pytest.approx(values["sargan"], rel=1e-7)


def test_fifteen_hundred_instruments_equal_the_reference_and_get_an_honest_interval():
    df, _, values = loaded("iv_ak80_saturated")
    fit = functools.partial(causal.iv, df, "lwage ~ [education ~ qob:C(yob):sob]", absorb="yob:sob", covariance="hc0")
    with pytest.warns(match="are weak"):
        two_stage, liml = fit(), fit(method="liml")
    assert (two_stage.estimate, two_stage.std_error) == pytest.approx((values["coef"], values["se_hc0"]), rel=1e-7)
    assert (liml.estimate, liml.kappa) == pytest.approx((values["liml"], values["kappa"]), rel=1e-7)
    assert two_stage.first_stage["classical_f"].item() == pytest.approx(values["first_stage_F_iid"], rel=1e-7)
    assert two_stage.summary()["upper"].item() > liml.estimate


@pytest.mark.parametrize("name", ["cigarettes_panel", "cigarettes_pooled", "crime_two_endogenous"])
def test_absorbed_and_clustered_iv_equals_pyfixest(name):
    df, columns, values = loaded(f"ivfe_{name}")
    fit = functools.partial(causal.iv, df, formula(columns), absorb=columns["absorb"])
    with problems_allowed():
        plain, default = fit(cluster=columns["cluster"], covariance="hc0"), fit(cluster=columns["cluster"])
        classical = fit(covariance="iid")
    assert_rows(plain, "estimate", values["coef"], 1e-6)
    assert_rows(plain, "std_error", values["se_cluster_cr0"], 1e-6)
    if "se_iid" in values:
        assert_rows(default, "std_error", values["se_cluster_fixest_default"], 1e-6)
        assert_rows(classical, "std_error", values["se_iid"], 1e-6)
        assert default.first_stage["f"].item() == pytest.approx(values["first_stage_F_cluster_fixest_default"])
        assert_set(plain.anderson_rubin(), values["anderson_rubin_cluster_cr0"]["set95"])


def test_least_squares_with_two_way_effects_equals_pyfixest():
    df, _, values = loaded("twfe_mpdta")
    df = df.assign(after=(df.first_treat > 0) & (df.year >= df.first_treat))
    fit = causal.iv(df, "lemp ~ after", absorb=["countyreal", "year"], cluster="countyreal")
    assert (fit.estimate, fit.std_error) == pytest.approx((values["estimate"], values["se"]), rel=1e-7)
