"""Regression discontinuity against rdrobust's and rddensity's answers, least squares and simulated truth."""

import functools

import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed
from designs_helpers import assert_complete, assert_same, reference_case
from hypothesis import given
from hypothesis import strategies as st

from structural import DataError, StructuralWarning, causal, datasets
from structural.causal.discontinuity.density import density_test
from structural.causal.discontinuity.reading import split_at_cutoff
from structural.numerics.satterthwaite import residual_moments

XY = {"outcome": "y", "running": "x"}
SENATE = {"outcome": "vote", "running": "margin", "missing": "drop"}
SENATE_CASES = ["", "_cer", "_clustered", "_covariates", "_fixed_h", "_fixed_h_hc1", "_quadratic_uniform"]
FUZZY_CASES = ["lmb", "lmb_fixed_h", "mortgages", "mortgages_fixed_h"]
TABLE = datasets.simulate_cutoff(1000)


@functools.cache
def real(name):
    if name == "senate":
        return datasets.load("senate")
    from causaldata import close_elections_lmb, mortgages

    return {"lmb": close_elections_lmb, "mortgages": mortgages}[name].load_pandas().data


@pytest.mark.parametrize(
    "name",
    [*(f"rd_senate{end}" for end in [*SENATE_CASES, "_two_bandwidths"]), *(f"rd_fuzzy_{n}" for n in FUZZY_CASES)],
)
def test_reference(name):
    case = reference_case(name)
    options, expected = case["model"]["options"], case["values"]
    estimate = functools.partial(
        causal.rd,
        real(case["data"]["name"]),
        outcome=case["columns"]["y"],
        running=case["columns"]["running"],
        cutoff=options.get("c", 0),
        treatment=options.get("fuzzy"),
        covariates=options.get("covs", ()),
        cluster=options.get("cluster"),
        order=options.get("p"),
        kernel=options.get("kernel", "triangular"),
        covariance=options.get("vce", "neighbours"),
        missing="drop",
    )
    rule = {"cerrd": "coverage", "msetwo": "mse_each_side"}.get(options.get("bwselect"), "mse")
    with problems_allowed():
        fit = estimate(bandwidth=expected["h"], bias_bandwidth=expected["b"], small_sample="cluster" not in options)
        own = estimate(bandwidth=options.get("h", rule), bias_bandwidth=options.get("b"))
    found = [fit.estimate, fit.std_error, fit.robust.estimate, fit.robust.std_error, *fit.robust.summary().iloc[0, 2:4]]
    wanted = [expected[key] for key in ("conventional", "se_conventional", "bias_corrected", "se_robust")]
    assert found == pytest.approx([*wanted, *expected["ci_robust"]], rel=1e-7)
    assert [fit.sides["rows"].tolist(), fit.sides["rows_used"].tolist()] == [expected["n"], expected["n_within_h"]]
    assert [*own.sides["bandwidth"], *own.sides["bias_bandwidth"]] == pytest.approx(expected["h"] + expected["b"], 1e-4)
    if "first_stage" in expected:
        assert fit.summary().loc["first_stage"].iloc[:2].tolist() == pytest.approx([*expected["first_stage"].values()])


def test_the_senate_as_published():
    fit = causal.rd(real("senate"), **SENATE, cutoff=0, treatment=None)
    assert fit.summary().loc["effect", "estimate":"upper"].tolist() == pytest.approx(
        [7.414, 1.459, 4.094, 10.919], 1e-3
    )
    assert "Dropped 93 rows" in fit.diagnostics()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kink": True}, [0.7074763339, 0.5349998453, 1.0037312693, 0.7090560640, 19.8417491925]),
        (
            {"weight": "population", "kernel": "epanechnikov"},
            [4.5961174849, 1.7327102901, 4.2442862335, 2.0544965185, 13.6729701496],
        ),
    ],
)
def test_kinks_and_weights_match_rdrobust(options, expected):
    fit = causal.rd(real("senate"), **SENATE, **options)
    found = [fit.estimate, fit.std_error, fit.robust.estimate, fit.robust.std_error, fit.sides["bandwidth"].iloc[0]]
    assert found == pytest.approx(expected, rel=1e-5)


def test_the_density_is_near_rddensitys():
    roles = {"outcome": "vote", "treatment": None, "covariates": (), "weight": None}
    sides = split_at_cutoff(real("senate"), "margin", 0, roles, "drop", "triangular", "neighbours").sides
    found = density_test(sides, 0.0, np.array([20.0, 25.0]))
    assert found.values == pytest.approx([-0.004235048, 0.022252228, 0.018017180], rel=0.002)
    assert found.std_errors == pytest.approx([0.004309755, 0.003443355, 0.002591774], rel=0.02)


def test_a_uniform_kernel_is_least_squares():
    near = TABLE[TABLE["x"].abs() <= 0.3]
    design = np.column_stack([near["w"], near["w"] * near["x"], near["x"], near["z"], np.ones(len(near))])
    fit = causal.rd(TABLE, **XY, covariates=["z"], kernel="uniform", bandwidth=0.3)
    assert fit.estimate == pytest.approx(np.linalg.lstsq(design, near["y"])[0][0])


def test_degrees_of_freedom_match_the_written_out_matrix():
    rng = np.random.default_rng(0)
    variances, loadings, mixing = rng.random(7), rng.normal(size=(7, 2)), rng.normal(size=(2, 7))
    residual = np.eye(7) - loadings @ mixing
    full = residual * variances @ residual.T
    found = residual_moments(variances, loadings, (mixing * variances).T, mixing * variances @ mixing.T)
    assert found == pytest.approx((np.trace(full), np.trace(full) ** 2 / np.sum(full**2)))


@pytest.mark.parametrize("design", ["sharp", "fuzzy", "kink"])
def test_simulated_effects_are_recovered(design, tmp_path):
    table = datasets.simulate_cutoff(60_000, design=design)
    fit = causal.rd(table, **XY, treatment="w", covariates=["z"], kink=design == "kink")
    assert abs(fit.estimate - 0.5) < 3 * fit.robust.std_error < 0.3
    assert not fit.weak
    assert_complete(fit, tmp_path)


@given(st.integers(0, 99), st.sampled_from([1e-6, 0.1, 3.0, 1e5]), st.floats(-50, 50))
def test_row_order_units_and_direction_change_nothing(seed, scale, shift):
    table = TABLE.assign(x=(np.floor(200 * TABLE["x"]) + 0.5) / 200)
    moved = table.sample(frac=1, random_state=seed).assign(
        x=lambda t: scale * (shift - t["x"]), y=lambda t: shift - t["y"]
    )
    assert_same(causal.rd(moved, **XY, cutoff=scale * shift), causal.rd(table, **XY), rel=1e-5)


def test_few_clusters_widen_the_interval():
    fit = causal.rd(TABLE.assign(group=np.arange(1000) % 8), **XY, cluster="group")
    assert 4 < fit.robust.degrees[0] <= 7
    assert np.ptp(fit.interval()) > 2 * 1.96 * fit.robust.std_error


def test_no_first_stage_gives_a_robust_set():
    table = TABLE.assign(w=np.random.default_rng(1).integers(2, size=1000))
    with pytest.warns(StructuralWarning, match="no clear first stage.*Anderson-Rubin"):
        fit = causal.rd(table, **XY, treatment="w")
    assert fit.summary().loc["effect", ["lower", "upper"]].tolist() == [-np.inf, np.inf]
    end = fit.anderson_rubin()[0][1]
    fixed = {"bandwidth": fit.sides["bandwidth"], "bias_bandwidth": fit.sides["bias_bandwidth"]}
    assert causal.rd(table.assign(y=table["y"] - end * table["w"]), **XY, **fixed).p_value == pytest.approx(0.05)


def test_sorting_imbalance_and_coarse_scores_are_reported():
    table = datasets.simulate_cutoff(20_000)
    sorted_over = table.assign(x=table["x"].mask(table["x"].between(-0.1, 0) & (table["z"] > 0), -table["x"]))
    with pytest.warns(StructuralWarning) as caught:
        causal.rd(sorted_over, **XY, covariates=["z"])
    assert ["density of 'x' jumps" in str(caught[0].message), "'z' change" in str(caught[1].message)] == [True, True]
    with pytest.warns(StructuralWarning, match="distinct values within the bandwidth"):
        causal.rd(table.assign(x=np.floor(10 * table["x"]) + 0.5), **XY)


def test_collinear_covariates_are_named():
    fit = causal.rd(TABLE.assign(twice=2 * TABLE["z"], one=1), **XY, covariates=["z", "twice", "one", "w"])
    assert "Dropped 'twice', 'one', 'w'" in fit.diagnostics()
    assert_same(fit, causal.rd(TABLE, **XY, covariates=["z"]))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"cutoff": 5}, "No row has 'x' at or above the cutoff of 5"),
        ({}, {"cutoff": -5}, "No row has 'x' below"),
        ({}, {"cutoff": "0"}, "cutoff= is a number"),
        ({}, {"bandwidth": 1e-4}, "too few for a polynomial"),
        ({}, {"bandwidth": -1}, "positive number"),
        ({}, {"kernel": "triangle"}, "Did you mean 'triangular'"),
        ({}, {"kink": True, "order": 0}, "order= must be"),
        ({"x": np.sign(TABLE["x"])}, {}, "1 distinct values below"),
        ({"y": TABLE["y"].shift()}, {}, "'y' is missing.*missing='drop'"),
        ({"x": pd.Timestamp("2020")}, {}, "holds dates"),
        ({"w": 1 * (TABLE["x"] > 0.9)}, {"treatment": "w"}, "no first stage"),
        ({"w": np.maximum(TABLE["x"], 0)}, {"treatment": "w"}, "use kink=True"),
        ({}, {"cluster": "w"}, "all in one cluster"),
    ],
)
def test_bad_input(changes, options, message):
    with pytest.raises(DataError, match=message):
        causal.rd(TABLE.assign(**changes), **XY, **options)


def test_single_precision_keeps_rows_at_the_cutoff_above_it():
    table = TABLE.assign(x=(np.floor(100 * TABLE["x"]) / 100 + 2.3).round(2))
    double, single = (causal.rd(table.astype({"x": kind}), **XY, cutoff=2.3) for kind in (float, np.float32))
    assert single.sides["rows"].tolist() == double.sides["rows"].tolist()


def test_a_wild_value_of_the_running_variable_changes_little():
    fit = causal.rd(TABLE.assign(x=TABLE["x"].mask(TABLE.index == 0, 99999)), **XY)
    assert fit.estimate == pytest.approx(causal.rd(TABLE, **XY).estimate, abs=0.02)
