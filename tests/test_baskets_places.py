"""The travel-time factorization on a simulated town, and the checks of its data."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

import structural
from structural import DataError, datasets, shopping
from structural import counterfactual as cf
from structural.shopping.places import economics

MODEL = shopping.TravelTimeFactorization(6, 1, features=["cuisine", "rating"])


@pytest.fixture(scope="module")
def world():
    data, truth = datasets.simulate_places(users=400, places=24, truth=True)
    return *data.split(0.2), truth


@pytest.fixture(scope="module")
def fit(world):
    return MODEL.fit(world[0], progress=False)


def with_distances(data, unit=1.0):
    arrays = data.arrays
    table = pd.DataFrame(unit * arrays.distance, arrays.users, arrays.places).stack().rename("distance").reset_index()
    return {"visits": data.visits, "places": data.places.drop(columns=["x", "y"]), "distances": table}


def test_the_truth_is_recovered(fit, world):
    truth, summary = world[2], fit.summary()
    for row, value in (("sensitivity", np.exp(np.log(truth.sensitivity).mean())), ("appeal[rating]", truth.rating)):
        assert abs(summary.loc[row, "estimate"] - value) < 3 * summary.loc[row, "std_error"]
    assert fit.posterior_predictive(50).diagnostics().ok


def test_after_a_closing_visits_move_as_predicted_and_not_as_a_plain_logit_says(fit, world):
    train, test, truth = world
    logit = shopping.TravelTimeFactorization(0, 0, random_distance=False, habits=False).fit(train, progress=False)
    assert fit.score(test)["place"] > logit.score(test)["place"] + 0.1
    for place in truth.shares().nlargest(3).index:
        true = (truth.shares(without=place) - truth.shares()).drop(place)
        found = [cf.evaluate(own, cf.Remove(place), draws=0).summary().loc["share", "change"] for own in (fit, logit)]
        assert found[0].sum() == pytest.approx(0, abs=1e-5)
        assert abs(found[0] - true).sum() < 0.7 * abs(found[1] - true).sum()


def test_fitted_visits_have_a_pointwise_likelihood_and_are_no_test(fit, world):
    train = world[0]
    with pytest.warns(structural.StructuralWarning, match="also fitted"):
        fitted = fit.score(train)["place"]
    with pytest.warns(structural.StructuralWarning, match="also fitted"):
        fit.score(train.split(0.5)[1])
    few = dataclasses.replace(fit, estimates=dataclasses.replace(fit.estimates, draws=fit.estimates.draws[:1, :32]))
    chances = np.exp(few.idata.log_likelihood["place"].to_numpy()).mean(axis=(0, 1))
    assert np.log(chances).mean() == pytest.approx(fitted, abs=0.01)
    predicted = fit.predict().stack()[pd.MultiIndex.from_frame(train.visits[["user", "place"]])]
    assert np.corrcoef(chances, predicted)[0, 1] > 0.98


def test_an_opening_takes_visits_and_is_worth_some_travel(fit):
    branch = cf.Introduce("branch", like="place 6", features={"x": 5.0, "y": 5.0, "cuisine": "thai"})
    summary = cf.evaluate(fit, branch, size=1000, draws=20).summary()
    assert (summary.loc["share", "change"].drop("branch") < 0).all()
    assert summary.loc[("visits", "branch"), "change"] == pytest.approx(
        1000 * summary.loc[("share", "branch"), "change"]
    )
    assert summary.loc[("travel_surplus", "all"), "change_lower"] > 0
    sites = pd.DataFrame({"x": [5, 11], "y": [5, 11]}, ["centre", "far"])
    best = fit.openings(sites, {"rating": [3.0, 5.0]}, draws=40)
    assert (best.index[0], best.index[-1]) == (("centre", "5.0"), ("far", "3.0"))
    with pytest.warns(structural.StructuralWarning, match="far outside"):
        fit.openings("place 0", {"rating": 40}, draws=2)
    assert fit.openings(draws=100)["share"].mean() == pytest.approx(1 / 25, rel=0.3)


def test_people_go_further_for_better_places(fit, world):
    further = fit.willingness_to_travel(over="place 0", draws=20)["willingness_to_travel"]
    assert further["place 0"] == pytest.approx(0, abs=1e-4)
    arrays, truth = world[0].arrays, world[2]
    distance = pd.DataFrame(arrays.distance, columns=arrays.places)[truth.utility.columns]
    assert further.corr((truth.utility + truth.sensitivity * np.log(distance + 0.25)).median()) > 0.9
    assert (fit.elasticities(draws=20).summary()["upper"] < 0).all()


def test_units_row_order_and_a_table_of_distances_change_nothing(fit, world):
    tables = {name: own.sample(frac=1, random_state=0) for name, own in with_distances(world[0], 64.0).items()}
    other = MODEL.fit(shopping.PlaceData(**tables), progress=False)
    pd.testing.assert_frame_equal(other.summary(), fit.summary(), rtol=1e-3)
    metres, km = (cf.evaluate(own, cf.Remove("place 6"), draws=4).summary()["change"] for own in (other, fit))
    assert metres["travel_surplus", "all"] == pytest.approx(64 * km["travel_surplus", "all"], rel=1e-3)


def test_it_is_a_demand_in_jax_and_survives_saving(fit, tmp_path):
    structural.save(fit, tmp_path / "fit")
    loaded = structural.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(loaded.predict(), fit.predict())
    market, parameters = fit.market(), jax.tree.map(lambda leaf: leaf[0], fit.parameter_draws(1))
    quantities = fit.demand_for(market).quantities
    np.testing.assert_allclose(jax.jit(quantities)(parameters, market), quantities(parameters, market), rtol=1e-4)
    assert loaded.plot() and "appeal" in loaded.idata.posterior


def test_places_open_and_close(fit, world):
    train = world[0]
    closed = train.places["place"].map({"place 6": 6})
    with pytest.raises(DataError, match="not open then"):
        dataclasses.replace(train, places=train.places.assign(closed=closed))
    visits = train.visits.query("place != 'place 6' or period < 6")
    data = shopping.PlaceData(visits, train.places.assign(closed=closed), train.users)
    assert data.arrays.open.sum(axis=1).tolist() == [24, 23]
    assert fit.predict(data)["place 6"].max() == 0


def test_great_circles():
    paris, london = np.array([[48.8566], [2.3522]]), np.array([[51.5074], [-0.1278]])
    assert economics.distances(paris, london, economics.GLOBE).item() == pytest.approx(343.6, abs=0.5)


def test_bad_input_is_refused(fit, world):
    train, tables = world[0], with_distances(world[0])
    table = tables["distances"]
    for value in (np.nan, -1.0):
        with pytest.raises(DataError, match="missing or negative"):
            shopping.PlaceData(
                **tables | {"distances": table.assign(distance=table["distance"].mask(table.index == 3, value))}
            )
    questions = {
        "has no row for 1 of": lambda: shopping.PlaceData(**tables | {"distances": table.iloc[1:]}),
        "beyond the user's reach": lambda: dataclasses.replace(train, reach=1.0),
        "impossible coordinate": lambda: dataclasses.replace(train, users=train.users.assign(x=np.nan)),
        "Distances are needed": lambda: shopping.PlaceData(train.visits, train.places),
        "no row of places": lambda: dataclasses.replace(train, places=train.places.iloc[1:]),
        "no price": lambda: cf.evaluate(fit, cf.PriceChange(relative=0.1)),
        "no place in reach": lambda: cf.evaluate(fit, cf.Remove(list(train.places["place"]))),
        "no feature of the model": lambda: fit.openings(kinds={"stars": 3}),
    }
    for message, ask in questions.items():
        with pytest.raises(DataError, match=message):
            ask()
