"""Difference-in-differences against R did's answers, closed forms and simulated truth."""

import numpy as np
import pandas as pd
import pytest
from conftest import problems_allowed
from designs_helpers import PANEL, assert_complete, assert_same, reference_case, shared_table
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from structural import DataError, StructuralWarning, causal, datasets
from structural.causal.panels import moments

TABLE = datasets.simulate_rollout({3: 20, 5: 25, 0: 40}, 6, seed=1)
NEVER = TABLE["first_treated"] == 0


def did(table=TABLE, **options):
    return causal.did(table, **(PANEL | {"first_treated": "first_treated"} | options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("never", {}),
        ("notyet", {"controls": "not_yet"}),
        ("universal", {"base_period": "universal"}),
        ("lpop_dr", {"covariates": ["lpop"]}),
        ("lpop_ipw", {"covariates": ["lpop"], "method": "ipw"}),
        ("lpop_reg", {"covariates": ["lpop"], "method": "regression"}),
    ],
)
def test_reference(name, options):
    case = reference_case(f"did_mpdta_{name}")
    roles = {"outcome": "lemp", "unit": "countyreal", "period": "year", "first_treated": "first.treat"}
    fit, expected = did(shared_table("mpdta"), **roles, **({"base_period": "varying"} | options)), case["values"]

    def close(values):
        return pytest.approx([value or 0 for value in values], rel=case["tolerance"]["rtol"], abs=1e-10)

    assert [fit.estimate, fit.std_error] == close(expected["simple"].values())
    paths = {"event_study": fit.event_study(), "by_group": fit.by_cohort(), "by_calendar": fit.by_period()}
    for key, path in paths.items():
        wanted = expected[key]
        assert list(path.names) == wanted["at"]
        found = [*path.values, *path.std_errors, path.average.estimate, path.average.std_error]
        assert found == close([*wanted["att"], *wanted["se"], wanted["overall"], wanted["overall_se"]])
    cells = pd.DataFrame(expected["group_time"]).dropna()
    assert fit.group_time().reset_index().iloc[:, :4].to_numpy().ravel().tolist() == close(cells.to_numpy().ravel())
    assert fit.pre_trend_p_value == pytest.approx(expected["pretest_p"], abs=1e-5)


def changes(table):
    wide = table.pivot(index=["first_treated", "unit"], columns="period", values="y")
    return (wide[2] - wide[1]).loc[2], (wide[2] - wide[1]).loc[0]


def test_two_equal_groups_give_students_test():
    table = datasets.simulate_rollout({2: 6, 0: 6}, 2)
    fit, expected = did(table), stats.ttest_ind(*changes(table))
    assert [*np.ravel(fit.interval()), fit.p_value] == pytest.approx([*expected.confidence_interval(), expected.pvalue])
    assert fit.pre_trend_p_value is None


def test_one_treated_unit_gets_placebo_inference():
    table = datasets.simulate_rollout({2: 1, 0: 15}, 2)
    with pytest.warns(StructuralWarning, match="only placebo inference"):
        fit = did(table, small_sample=False)
    assert np.ravel(fit.interval()) == pytest.approx(stats.ttest_ind(*changes(table)).confidence_interval())


@pytest.mark.parametrize("method", ["dr", "ipw", "regression"])
def test_errors_are_the_derivatives_in_the_weights(method):
    table = datasets.simulate_rollout({2: 9, 3: 9, 0: 14}, 3, confounded=True).drop(index=[4, 40, 80])
    table["size"] = 1.0 + table["unit"] % 3
    options = {"covariates": ["x"], "weight": "size", "controls": "not_yet", "method": method}
    with problems_allowed():
        fit = did(table, **options)
        nudged = [
            did(table.assign(size=table["size"] * (1 + 1e-6 * (table["unit"] == u))), **options) for u in range(33)
        ]
    assert np.linalg.norm([(other.estimate - fit.estimate) / 1e-6 for other in nudged]) == pytest.approx(
        fit.std_error, 1e-4
    )


def test_copies_in_one_cluster_add_nothing():
    copies = pd.concat([TABLE.assign(state=TABLE["unit"], unit=TABLE["unit"] + 1000 * k) for k in range(3)])
    assert_same(did(copies, cluster="state").event_study(), did().event_study())


def test_covariates_remove_confounded_trends():
    table = datasets.simulate_rollout({4: 1500, 6: 1500, 0: 3000}, confounded=True)
    truth, fit = table["effect"][table["effect"] > 0].mean(), did(table, covariates=["x"])
    assert abs(fit.estimate - truth) < 3 * fit.std_error < 0.1
    with pytest.warns(StructuralWarning, match="already moving apart"):
        assert did(table).estimate > truth + 0.2


def test_leads_are_labelled_and_bands_hold_their_level():
    study = did().event_study()
    table = study.summary()
    assert table["phase"].tolist() == ["before"] * 3 + ["reference"] + ["after"] * 4
    assert table.loc[-1, "estimate":"upper"].tolist() == [0, 0, 0, 0]
    draws, (lower, upper) = study.draws(20_000, seed=5), study.band()
    assert ((lower <= draws) & (draws <= upper)).all(axis=1).mean() == pytest.approx(0.95, abs=0.006)


def test_anticipation_moves_the_reference():
    early = TABLE.assign(first_treated=TABLE["first_treated"].where(NEVER, TABLE["first_treated"] - 1))
    study = did(anticipation=1).event_study()
    assert study.reference == -2
    assert study.values == pytest.approx(did(early).event_study().values)


@given(st.integers(0, 99), st.sampled_from([0, np.nan, np.inf, 99]), st.sampled_from([1e-6, 1.0, 1e6]))
def test_row_order_labels_and_codes_for_never_change_nothing(seed, never, scale):
    table = TABLE.assign(unit=[f"store {(7 * u + seed) % 85}" for u in TABLE["unit"]], x=scale * TABLE["x"])
    table["first_treated"] = table["first_treated"].astype(float).mask(NEVER, never)
    assert_same(did(table.sample(frac=1, random_state=seed), covariates=["x"]), did(covariates=["x"]))


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2020-10-31", periods=6, freq="ME"),
        pd.date_range("2020-03-01", periods=6, freq="W", tz="Europe/Paris"),
        pd.period_range("2020Q3", periods=6, freq="Q"),
        pd.date_range("2020-01-01", periods=6).date,
        ["2020-10", "2020-11", "2020-12", "2021-01", "2021-02", "2021-03"],
        [202010, 202011, 202012, 202101, 202102, 202103],
        [0, 2, 4, 6, 8, 10],
    ],
)
def test_periods_may_be_dates(labels, tmp_path):
    names = pd.Series(labels, range(1, 7))
    fit = did(TABLE.assign(period=TABLE["period"].map(names), first_treated=TABLE["first_treated"].map(names)))
    assert_same(fit.event_study(), did().event_study())
    assert fit.event_study().names == tuple(range(-4, 4))
    assert_complete(assert_complete(fit, tmp_path).by_cohort(), tmp_path)


def test_an_absent_period_still_counts_as_time():
    assert did(TABLE[TABLE["period"] != 4]).group_time().loc[(3, 5), "event_time"] == 2


def test_without_never_treated_units_the_last_cohort_is_the_control():
    fit = did(TABLE[~NEVER])
    assert fit.estimate == pytest.approx(did(TABLE[~NEVER & (TABLE["period"] < 5)]).estimate)
    assert "No unit is never treated" in fit.diagnostics()


def test_what_is_dropped_is_named():
    assert "Dropped 'twice'" in did(TABLE.assign(twice=2 * TABLE["x"]), covariates=["x", "twice"]).diagnostics()
    with pytest.warns(StructuralWarning, match=r"Dropped 1 units with no pre-period \(unit = 7\)"):
        did(TABLE.assign(first_treated=TABLE["first_treated"].mask(TABLE["unit"] == 7, 1)))
    with pytest.warns(StructuralWarning, match=r"2 treated cohort-periods are left out.*\(3, 6\)"):
        did(TABLE[~(NEVER & (TABLE["period"] == 6))])


@pytest.mark.parametrize("missing", ["refuse", "drop"])
def test_a_covariate_missing_for_all_controls_in_a_period(missing):
    table = TABLE.assign(x=TABLE["x"].mask(NEVER & (TABLE["period"] == 2)))
    with pytest.raises(DataError, match="'x' is missing for all never-treated control units in period 2"):
        did(table, covariates=["x"], missing=missing)


@pytest.mark.parametrize(
    ("changed", "options", "message"),
    [
        ({"period": TABLE["period"].replace(6, 5)}, {}, "85 unit-periods are repeated: unit = 1 in period 5"),
        ({"first_treated": 1 * (TABLE["effect"] > 0)}, {}, "changes within 45 of 85 units.*0/1 indicator"),
        ({"first_treated": 1 * ~NEVER}, {}, "no pre-period"),
        ({"first_treated": 0}, {}, "no unit is treated"),
        ({"first_treated": 3}, {}, "No treated cohort can be compared"),
        ({"period": TABLE["period"] - 3}, {}, "0 could mean never treated"),
        ({"period": TABLE["period"].map("week {}".format)}, {}, "order in time is not clear"),
        ({"first_treated": pd.Timestamp("2020")}, {}, "Write both the same way"),
        ({"x": TABLE["x"] + 9 * NEVER}, {"covariates": ["x"]}, "almost no overlap"),
        ({"x": TABLE["unit"] < 5}, {"covariates": ["x"]}, "'x' sets units of cohort 3 apart"),
        ({"state": TABLE["period"]}, {"cluster": "state"}, "Each unit must stay in one cluster"),
        ({"state": NEVER}, {"cluster": "state"}, "two units or clusters"),
        ({"y": TABLE["y"].shift()}, {}, "missing='drop'"),
        ({}, {"controls": "notyet"}, "Did you mean 'not_yet'"),
    ],
)
def test_bad_input(changed, options, message):
    with pytest.raises(DataError, match=message):
        did(TABLE.assign(**changed), **options)


@pytest.mark.parametrize("options", [{}, {"controls": "not_yet", "base_period": "varying", "weight": "size"}])
def test_the_shortcut_for_large_cohorts_is_exact(options):
    table = datasets.simulate_rollout({2: 300, 4: 300, 5: 300, 0: 300}, 5).assign(size=lambda t: 1 + t["unit"] % 2)
    quick, slow = did(table, **options), did(table.assign(own=table["unit"]), cluster="own", **options)
    for name, expected in slow.tables().items():
        pd.testing.assert_frame_equal(quick.tables()[name], expected, rtol=1e-8)
    assert_same(quick, slow)
    assert quick.pre_trend_p_value == pytest.approx(slow.pre_trend_p_value)


def test_a_dominant_unit_gets_placebo_inference():
    table = datasets.simulate_rollout({2: 3, 0: 40}, 2)
    with pytest.warns(StructuralWarning, match="most of the weight"):
        assert did(table.assign(size=1 + 38 * (table["unit"] == 1)), weight="size").std_error > 0.7


def test_units_that_anticipate_a_later_adoption_are_not_controls():
    table = datasets.simulate_rollout({4: 20, 5: 20, 0: 20}, 4)
    fit = did(table, anticipation=1, controls="not_yet")
    assert fit.estimate == pytest.approx(did(table[table["first_treated"] != 5], anticipation=1).estimate)


@pytest.mark.parametrize("absent", [[3], [3, 4, 5, 6, 7]])
def test_event_time_counts_from_an_absent_adoption_period(absent):
    table = datasets.simulate_rollout({3: 10, 0: 10}, 9)
    whole, part = did(table).group_time(), did(table[~table["period"].isin(absent)]).group_time()
    pd.testing.assert_frame_equal(part, whole.drop(absent, level="period"))


@pytest.mark.parametrize("step", ["MS", "QS", "D", "B"])
def test_a_date_inside_a_period_counts_in_it(step):
    dates = pd.Series(pd.date_range("2021-01-01", periods=6, freq=step), range(1, 7))
    inside = dates + pd.Timedelta(hours=9 + 24 * 40 * (step == "QS") + 24 * 9 * (step == "MS"))
    fit = did(TABLE.assign(period=TABLE["period"].map(dates), first_treated=TABLE["first_treated"].map(inside)))
    assert_same(fit.event_study(), did().event_study())


def test_single_precision_dates_find_their_period():
    table = TABLE.assign(period=TABLE["period"] / 10, first_treated=(TABLE["first_treated"] / 10).astype(np.float32))
    assert_same(did(table), did())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(first_treated=0.9 * TABLE["first_treated"]), "between two periods"),
        (TABLE[(TABLE["period"] != 2) | (TABLE["unit"] > 10)], "10 of 45 treated units have no row"),
        (TABLE.assign(period=TABLE["period"] - 1, first_treated=1 * ~NEVER), "only 0 and 1"),
        (TABLE.assign(period=TABLE["period"] - 1).replace({"first_treated": {0: 99, 3: 0, 5: 4}}), "no pre-period"),
    ],
)
def test_doubtful_input_warns(table, message):
    with pytest.warns(StructuralWarning, match=message):
        did(table)


@pytest.mark.parametrize("options", [{}, {"controls": "not_yet", "base_period": "varying"}, {"cluster": "pair"}])
def test_rotating_large_adjusted_cohorts_is_exact(options, monkeypatch):
    table = datasets.simulate_rollout({3: 4000, 4: 4000, 0: 12_000}, 4, seed=1)
    table = table.assign(pair=table["unit"] // 2, y=1e-6 * table["y"]).sample(frac=0.97, random_state=0)
    lengths = []
    monkeypatch.setattr(moments, "root", lambda gram, root=moments.root: lengths.append(len(gram)) or root(gram))
    quick = did(table, covariates=["x"], **options)
    monkeypatch.setattr(moments, "_MOST_CELLS", 0)
    slow = did(table, covariates=["x"], **options)
    assert len(lengths) == 1
    assert quick.pre_trend_p_value == pytest.approx(slow.pre_trend_p_value, rel=1e-9)
    pd.testing.assert_frame_equal(quick.summary(), slow.summary(), rtol=1e-9, atol=1e-20)
    for name, expected in slow.tables().items():
        pd.testing.assert_frame_equal(quick.tables()[name], expected, rtol=1e-9, atol=1e-20)
