"""Synthetic estimators against exact optima, optimality conditions and simulated truth."""

import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed
from designs_helpers import PANEL, assert_complete, assert_same, reference_case, shared_table
from hypothesis import given
from hypothesis import strategies as st

from structural import DataError, StructuralWarning, causal, datasets
from structural.numerics.completion import complete
from structural.numerics.simplex import simplex_weights

ESTIMATORS = [causal.synthetic_control, causal.synthetic_did, causal.matrix_completion]
TABLE = datasets.simulate_factor_panel(12, 14, start=11, seed=2)
ROLES = PANEL | {"treated": 1, "start": 11}


def real(name):
    if name == "prop99":
        return shared_table("california_prop99"), "California", 1989
    if name == "basque":
        return shared_table("basque").query("regionno != 1"), "Basque Country (Pais Vasco)", 1970
    from causaldata import castle

    table = castle.load_pandas().data
    first = table["sid"].map(table[table["post"] > 0].groupby("sid")["year"].min())
    return table[first.isna() | (first == 2007)], table["sid"][first == 2007].unique(), 2007


def assert_weights(found, expected):
    assert {str(label): weight for label, weight in found.items() if weight > 1e-6} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["prop99", "basque", "castle07"])
def test_reference(name):
    case, (table, treated, start) = reference_case(f"sdid_{name}"), real(name)
    columns, exact = case["columns"], case["values"]["exact_optimum"]
    roles = {"outcome": columns["y"], "unit": columns["unit"], "period": columns["time"]}
    control, double = (estimator(table, **roles, treated=treated, start=start) for estimator in ESTIMATORS[:2])
    found = [control.estimate, control.before_rmse, double.estimate]
    assert found == pytest.approx([exact["sc"], exact["sc_pre_rmse"], exact["sdid"]], rel=1e-5)
    assert_weights(control.weights, exact["sc_weights"])
    assert_weights(double.weights, exact["unit_weights"])
    assert_weights(double.time_weights, exact["time_weights"])
    if name == "castle07":
        assert double.std_error == pytest.approx(case["values"]["synthdid"]["sdid_se_jackknife"], rel=0.01)
    else:
        assert double.std_error == pytest.approx(exact["sdid_se_all_placebos"], rel=1e-5)


def test_predictors_on_the_basque_country():
    case, (table, treated, start) = reference_case("synth_predictors_basque"), real("basque")
    model, expected = case["model"], case["values"]["own_numpy"]
    predictors = [(name, model["time_predictors_prior"]) for name in model["predictors"]]
    options = {"outcome": "gdpcap", "unit": "regionname", "period": "year", "treated": treated, "start": start}
    options |= {"predictors": predictors + [entry[:2] for entry in model["special_predictors"]]}
    with pytest.warns(StructuralWarning, match="fit is poor"):
        equal = causal.synthetic_control(table, **options, importance="equal")
    assert_weights(equal.weights, expected["equal_V"]["weights"])
    searched = causal.synthetic_control(table, **options, fit_periods=model["time_optimize_ssr"])
    error = np.mean(searched.paths["gap"].loc[1960:1969] ** 2)
    assert expected["outcome_only"]["pre_mspe"] <= error < expected["catalonia_0.851_madrid_0.149"]["pre_mspe"]
    assert searched.balance["importance"].sum() == pytest.approx(1)


@given(st.integers(0, 999), st.integers(1, 30), st.integers(2, 60), st.sampled_from([0, 1e-6, 0.1, 100]))
def test_simplex_weights_are_optimal_in_any_order(seed, features, candidates, ridge):
    rng = np.random.default_rng(seed)
    gaps = rng.normal(size=(features, candidates)) + rng.normal(size=(features, 1)) / 2
    gaps[:, 1] = gaps[:, 0]
    weights, order = simplex_weights(gaps, ridge), rng.permutation(candidates)
    slopes = gaps.T @ gaps @ weights + ridge * weights
    assert (weights.min() >= 0, weights.sum()) == (True, pytest.approx(1))
    assert slopes @ weights == pytest.approx(slopes.min(), abs=1e-6)
    assert simplex_weights(gaps[:, order], ridge) == pytest.approx(weights[order], abs=1e-5)


def test_completion_solves_the_nuclear_norm_problem():
    values = TABLE["y"].to_numpy().reshape(12, 14)
    known = np.random.default_rng(0).random(values.shape) > 0.2
    fitted = complete(values, known, 2.0, debias=False).fitted
    residuals = known * (values - fitted)
    low_rank = fitted - fitted.mean(0) - fitted.mean(1, keepdims=True) + fitted.mean()
    assert np.abs([*residuals.sum(0), *residuals.sum(1)]).max() < 1e-4
    assert np.linalg.norm(residuals, 2) == pytest.approx(2.0, rel=1e-4)
    assert np.vdot(residuals, low_rank) == pytest.approx(2.0 * np.linalg.norm(low_rank, "nuc"), rel=1e-4)


def test_completion_recovers_an_effect_that_parallel_trends_miss():
    # One panel's estimate has a standard deviation of about 0.3.
    tables = [datasets.simulate_factor_panel(80, treated=8, shift=2.0, seed=seed) for seed in range(8)]
    options = PANEL | {"treated": range(1, 9), "start": 21, "replications": 19}
    with problems_allowed():
        completed = [causal.matrix_completion(table, **options).estimate for table in tables]
        parallel = [causal.did(t.assign(g=21 * (t["unit"] <= 8)), **PANEL, first_treated="g").estimate for t in tables]
    assert np.mean(completed) == pytest.approx(2, abs=0.3)
    assert np.mean(parallel) > 3


def test_completion_allows_gaps_and_staggered_starts():
    table, starts = datasets.simulate_factor_panel(40, 40, start=99), {1: 30, 2: 33, 3: 36}
    table["y"] += 2 * (table["period"] >= table["unit"].map(starts))
    kept = table.sample(frac=0.9, random_state=0)
    fit = causal.matrix_completion(kept, **PANEL, treated=list(starts), start=starts, replications=19)
    assert fit.estimate == pytest.approx(2, abs=0.5)
    assert "160 unit-periods have no outcome" in fit.diagnostics()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_row_order_units_and_dates_change_nothing(estimator, tmp_path):
    fit, months = estimator(TABLE, **ROLES), pd.period_range("2020-01", periods=15, freq="M")
    moved = TABLE.assign(
        y=1e6 * TABLE["y"] + 1e8, period=months[TABLE["period"]], unit=TABLE["unit"].map("${:02}$".format)
    )
    other = estimator(moved.sample(frac=1, random_state=0), **PANEL, treated="$01$", start="2020-12")
    assert other.summary().iloc[0, :4].tolist() == pytest.approx(1e6 * fit.summary().iloc[0, :4], rel=1e-4)
    assert fit.interval()[0] < 2 < fit.interval()[1]
    assert_complete(other, tmp_path)


def test_placebos_are_the_same_estimator_on_the_donors():
    fit = causal.synthetic_control(TABLE, **ROLES)
    with problems_allowed():
        fifth = causal.synthetic_control(TABLE[TABLE["unit"] != 1], **ROLES | {"treated": 5})
    assert fit.placebos.loc[5, "effect"] == pytest.approx(fifth.estimate)
    assert min(fit.p_value, fit.ratio_p_value) >= 1 / 12 - 1e-12


def test_the_p_value_agrees_with_the_interval():
    table = datasets.simulate_factor_panel()
    fit = causal.synthetic_did(table.assign(y=table["y"] - 0.8 * table["effect"]), **PANEL, treated=1, start=21)
    assert np.abs(fit.interval(1 - fit.p_value)).min() == pytest.approx(0, abs=1e-9)


def test_resampling_repeats_under_its_seed():
    options = ROLES | {"treated": [1, 2, 3], "inference": "bootstrap", "replications": 30}
    first, again, other = (causal.synthetic_did(TABLE, **options, seed=seed) for seed in (0, 0, 1))
    assert first.std_error == again.std_error != other.std_error


def test_a_unit_beyond_its_donors_is_flagged():
    table = TABLE.assign(y=TABLE["y"] + 20 * (TABLE["unit"] == 1))
    with pytest.warns(StructuralWarning, match="fit is poor"):
        fit = causal.synthetic_control(table, **ROLES)
    assert fit.interval()[0] < 2 < fit.interval()[1]
    assert_same(causal.synthetic_did(table, **ROLES), causal.synthetic_did(TABLE, **ROLES))


def test_incomplete_donors_are_dropped_on_request():
    fit = causal.synthetic_did(TABLE.drop(index=20), **ROLES, missing="drop")
    assert_same(fit, causal.synthetic_did(TABLE, **ROLES, donors=range(3, 13)))
    assert "Dropped 1 donors with missing outcomes: 2" in fit.diagnostics()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"start": 1}, "no pre-period"),
        (TABLE, {"start": 15}, "no treated period"),
        (TABLE, {"start": "2020-01-01"}, "Write both the same way"),
        (TABLE, {"treated": 99}, "names the unit 99"),
        (TABLE, {"treated": "effect"}, "not the name of a column"),
        (TABLE, {"treated": [1, 2], "start": {1: 9, 2: 11}}, "one start for all"),
        (TABLE, {"donors": [1, 2]}, "1 untreated units"),
        (TABLE, {"inference": "bootstrap"}, "Only inference='placebo' is valid"),
        (TABLE, {"predictors": [("y", [10, 11])]}, "must list periods before treatment"),
        (TABLE, {"predictors": ["effect"]}, "the same for every unit"),
        (TABLE.drop(index=20), {}, "missing in 1 unit-periods: unit = 2 in period 7"),
        (pd.concat([TABLE, TABLE.tail(1)]), {}, "repeated: unit = 12 in period 14"),
    ],
)
def test_bad_input(table, options, message):
    with pytest.raises(DataError, match=message):
        causal.synthetic_control(table, **ROLES | options)
