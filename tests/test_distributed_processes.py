"""Two processes give the answers of one, and fail together."""

import dataclasses
import inspect
import ipaddress
import sys
from functools import partial

import distributed_models as models
import numpy as np
import pandas as pd
import psutil
import pytest
from conftest import MIXED, long_data, problems_allowed
from distributed_pair import Pair, add_up, alone, counting, killed_in_stage, nodes_of, specified

import structural
from structural import DataError, causal, choice, datasets, forests
from structural import counterfactual as cf

VISITS = models.visits()
LOGIT = choice.Logit("price + quality")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Pair(tmp_path_factory.mktemp("pair")) as pair:
        yield pair


@pytest.fixture(scope="module")
def awkward():
    """The small part lacks the first item and the first region, and its incomes and weights are unlike the other's."""
    rng = np.random.default_rng(0)
    truth = {"price": -1.2, "quality": 0.7, "intercept[b]": 0.3, "intercept[c]": -0.4, "intercept[d]": 0.1}
    table = datasets.simulate_choices(LOGIT, truth, users=300, cases=4)
    small = table["user"] % 4 == 1
    chose_first = table["case"].isin(table.loc[(table["item"] == "a") & (table["chosen"] == 1), "case"])
    table = table[~(small & (chose_first | (table["item"] == "a")))]
    user, small = table["user"].to_numpy(), small[table.index].to_numpy()
    table = table.assign(
        user=[f"u{number}" for number in user],
        region=np.where(small, np.array(["north", "west"])[user // 4 % 2], np.array(["east", "north"])[user // 4 % 2]),
        income=rng.standard_normal(301)[user] + 3 * small,
        weight=rng.uniform(1, 2, 301)[user] * (1 + small),
        cost=table["price"] + rng.standard_normal(len(table)),
        store=user % 37,
    )
    return table, [table[small], table[~small]]


def in_parts(pair, fit, parts, *arguments, **options):
    return pair.results(*(partial(fit, part, *arguments, **options) for part in parts))


def cut(data, first):
    return [{name: values[rows] for name, values in data.items()} for rows in (first, ~first)]


def assert_same_fit(fits, expected, tolerance=1e-7):
    pd.testing.assert_frame_equal(fits[0].summary(), fits[1].summary(), check_exact=True)
    pd.testing.assert_frame_equal(fits[1].summary(), expected.summary(), rtol=tolerance, atol=tolerance)
    assert fits[1].title == expected.title
    assert {finding.message for finding in expected.findings} <= {finding.message for finding in fits[1].findings}


def assert_refused(pair, words, *calls, kind=DataError):
    for outcome in pair.outcomes(*calls):
        assert isinstance(outcome, kind), outcome
        assert words in str(outcome)


@pytest.mark.parametrize(("method", "instruments"), [("mle", ["cost"]), ("svi", [])])
def test_a_logit_in_unequal_parts_is_that_of_the_whole(pair, awkward, method, instruments):
    model = choice.Logit("price + quality + quality:region | scale(income) + 0", instruments=instruments)
    whole, parts = long_data(awkward[0], weight="weight"), [long_data(part, weight="weight") for part in awkward[1]]
    options = {"cluster": "store"} if method == "mle" else {}
    assert_same_fit(in_parts(pair, model.fit, parts, method, **options), model.fit(whole, method, **options))


@pytest.fixture(scope="module")
def mixed_parts(pair, mixed_data):
    first = mixed_data.user_of_case % 3 == 1
    return in_parts(pair, MIXED.fit, [mixed_data.of_cases(first), mixed_data.of_cases(~first)], "mle", simulations=200)


def test_parts_are_bound_to_the_items_and_categories_of_the_whole(pair, awkward):
    def data(table):
        band = pd.cut(table["income"], [-9, 2, 10, 20], labels=["low", "high", "none"])
        return long_data(table[table["item"] != "d"].assign(band=band), outside="away")

    model = choice.Logit("price:C(store) + price:band | region")
    expected = model.specify(data(awkward[0]))
    assert pair.results(*(partial(specified, model, data(part)) for part in awkward[1])) == [expected] * 2


def test_a_column_that_never_varies_in_one_part_means_the_same_in_both(pair, awkward):
    def data(table):
        promoted = (table["quality"] > 0) & (table["user"].str[1:].astype(int) % 4 != 1)
        table = table.assign(promoted=promoted * 1.0, display=np.where(promoted, "aisle", "no"))
        return long_data(table[table["item"] != "d"], outside="away")

    model = choice.Logit("scale(promoted) + price:display")
    expected = model.specify(data(awkward[0])).design
    for found in pair.results(*(partial(specified, model, data(part)) for part in awkward[1])):
        assert found.design.encoding == expected.encoding
        scaled = [term.item_terms[0].expression for term in (found.design, expected)]
        assert (scaled[0][1][2][1], scaled[0][2][1]) == pytest.approx((scaled[1][1][2][1], scaled[1][2][1]))


def test_wide_files_whose_row_numbers_restart_are_parts_unless_they_are_copies(pair):
    table = datasets.load("yogurt")
    wide = partial(choice.ChoiceData.from_wide, chosen="choice", price="price")
    parts = [wide(rows.reset_index(drop=True)) for rows in (table[:1000], table[1000:], table, table[::-1])]
    calls = [partial(specified, choice.Logit("price"), part) for part in parts]
    assert pair.results(*calls[:2]) == [choice.Logit("price").specify(parts[2])] * 2
    assert_refused(pair, "the same rows", *calls[2:])


def test_a_mixed_logit_keeps_each_users_simulations(mixed_parts, mixed_fit):
    assert_same_fit(mixed_parts, mixed_fit)
    np.testing.assert_allclose(mixed_parts[0].simulation_error(), mixed_fit.simulation_error(), rtol=1e-4)


def test_a_part_never_stands_for_the_market(mixed_parts, tmp_path):
    structural.save(mixed_parts[0], tmp_path / "fit")
    fit = structural.load(tmp_path / "fit")
    questions = (fit.elasticities, fit.willingness_to_pay, fit.posterior_predictive)
    for ask in (
        *questions,
        partial(cf.evaluate, fit, cf.Remove("a")),
        partial(cf.target_coupons, fit, "a", 0.3, 0.5, cost=1.0),
    ):
        with pytest.raises(DataError, match="only one of the 2 parts"):
            ask()
    assert not hasattr(fit.idata, "log_likelihood")
    assert len(fit.market(mixed_parts[1].data).weights) == len(mixed_parts[1].data.cases)


@pytest.mark.parametrize(("method", "options"), [("mle", {}), ("svi", {"draws": 200})])
def test_a_users_model_counts_its_prior_and_penalty_once(pair, method, options):
    fit = partial(structural.fit, models.penalised)
    fits = in_parts(pair, fit, cut(VISITS, np.arange(500) < 200), method, **options)
    assert_same_fit(fits, fit(VISITS, method, **options))
    with pytest.raises(DataError, match="only one part"):
        fits[0].posterior_predictive()


def test_a_summed_factor_that_is_zero_on_the_first_rows_counts_in_every_part(pair):
    parts = cut(VISITS, np.arange(500) % 100 < 50)[::-1]
    parts[1] = {name: values[::-1] for name, values in parts[1].items()}
    rare = [np.flatnonzero(part["x"] > 2.4) for part in parts]
    assert min(map(min, rare)) > 33
    for fit in in_parts(pair, partial(structural.fit, models.rare_events), parts, "mle"):
        assert fit.summary().loc["level", "estimate"] == pytest.approx((VISITS["y"].sum() - 30 * 3) / 500)


def test_minibatches_of_each_parts_users_agree_with_those_of_all(pair, tmp_path):
    fit = partial(structural.fit, models.by_user, method="svi", batch_size=30, user="user", draws=250)
    parts = cut(VISITS, VISITS["user"] % 3 == 0)
    found, expected = (own.summary() for own in (in_parts(pair, fit, parts, checkpoint=tmp_path / "a")[1], fit(VISITS)))
    # Two seeds in one process differ by about 0.07 standard errors in the typical user's mean.
    gaps = np.abs(found["estimate"] - expected["estimate"]) / expected["std_error"]
    assert gaps[:2].max() < 0.05
    assert np.sqrt(np.mean(gaps**2)) < 0.1
    np.testing.assert_allclose(found["std_error"][:2], expected["std_error"][:2], rtol=0.03)
    np.testing.assert_allclose(found["std_error"], expected["std_error"], rtol=0.2)
    resumed = in_parts(pair, fit, parts, checkpoint=tmp_path / "a")[0]
    pd.testing.assert_frame_equal(resumed.summary(), found, check_exact=True)


def test_counterfactual_draws_are_shared(pair, yogurt_logit):
    ask = partial(cf.evaluate, yogurt_logit, cf.PriceChange(relative={"dannon": 0.1}), draws=101)
    for outcome, batches in pair.results(partial(counting, "structural.numerics.batches", ask)):
        pd.testing.assert_frame_equal(outcome.summary(), ask().summary(), check_exact=True)
        assert max(sum(size for _, size in spans) for spans in batches) in (49, 50)
    # Fits that differ cannot share draws, and each process answers for its own.
    other = dataclasses.replace(yogurt_logit, vectors=1.5 * yogurt_logit.vectors)
    other = partial(cf.evaluate, other, *ask.args[1:], **ask.keywords)
    pd.testing.assert_frame_equal(pair.results(ask, other)[1].summary(), other().summary(), check_exact=True)


def test_trees_are_shared(pair):
    grow = partial(forests.RegressionForest(trees=120).fit, pd.DataFrame(VISITS), outcome="y", covariates=["x", "user"])
    grow = partial(nodes_of, grow)
    (first, dealt), (second, others) = pair.results(partial(counting, "structural.forests.grove", grow))
    assert (dealt, others) == ([[0, 100]], [[50]])
    expected = pair.results(partial(alone, grow), int)[0]
    np.testing.assert_array_equal([first, second], [expected, expected])


def test_large_values_cross_as_sharded_arrays_on_the_loopback_alone(pair):
    values = np.random.default_rng(0).standard_normal((2, 100_000))
    for found in pair.results(*(partial(add_up, own) for own in values)):
        np.testing.assert_array_equal(found, values.sum(axis=0))
    sockets = [own for process in pair.processes for own in psutil.Process(process.pid).net_connections()]
    for address in (ipaddress.ip_address(end.ip) for own in sockets for end in (own.laddr, own.raddr) if end):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_choice_parts_that_cannot_be_joined_are_refused_by_both(pair, awkward):
    whole, (small, large) = awkward

    def refused(words, first, second, method="mle", model=LOGIT, **roles):
        parts = long_data(first, **roles), long_data(second, **roles)
        assert_refused(pair, words, *(partial(model.fit, part, method) for part in parts))

    refused("users are in more than one part of the data (user = 'u1'", small, whole)
    refused("cases are in more than one part", small, whole, user=None)
    refused("The parts spell 'B', 'b' differently", small.replace("b", "B"), large)
    refused("MCMC cannot combine parts", small, large, "mcmc")
    refused("'quality' is missing", small, large.assign(quality=large["quality"].shift()))
    refused("numbers or categories", small.assign(region=1), large, model=choice.Logit("price:region"))
    parts = long_data(small, weight="weight"), long_data(large)
    assert_refused(pair, "disagree about weight=", *(partial(LOGIT.fit, part, "mle") for part in parts))
    assert_refused(pair, "different values of 'seed'", *(partial(LOGIT.fit, parts[1], seed=seed) for seed in (0, 1)))


@pytest.mark.parametrize(
    ("words", "functions"),
    [
        ("'y' is not a sum over the rows", [models.centred] * 2),
        ("an unknown for each row", [models.by_row] * 2),
        ("'typical' depends on the rows", [models.averaging] * 2),
        ("from outside its data", [models.Shifted(0.0), models.Shifted(1.0)]),
    ],
)
def test_models_that_are_no_sum_over_parts_are_refused_by_both(pair, words, functions):
    parts = cut(VISITS, np.arange(500) < 250)
    assert_refused(pair, words, *(partial(structural.fit, *own, "svi") for own in zip(functions, parts, strict=True)))


def test_other_mistakes_are_refused_by_both(pair):
    fit, parts = structural.fit, cut(VISITS, np.arange(500) < 200)
    by_rows = partial(fit, models.by_user, method="svi", batch_size=30, user="user")
    assert_refused(pair, "users are in more than one part", *(partial(by_rows, part) for part in parts))
    grouped = (partial(fit, models.within_users, part, "mle") for part in cut(VISITS, VISITS["user"] < 30))
    assert_refused(pair, "not a sum over the rows", *grouped)
    copies = (partial(fit, models.penalised, VISITS | {"x": VISITS["x"] + shift}, "mle") for shift in (0, 1))
    assert_refused(pair, "the same observations", *copies)
    orders = (partial(fit, models.penalised, pd.DataFrame(VISITS)[::step], "mle") for step in (1, -1))
    assert_refused(pair, "the same rows", *orders)
    assert_refused(pair, "what the model computes", *(partial(fit, models.Shifted(own), VISITS) for own in (0.0, 1.0)))
    regressions = [partial(causal.iv, pd.DataFrame(part), "y ~ [x ~ user]") for part in parts]
    assert_refused(pair, "cannot combine parts", *regressions)
    assert_refused(pair, "out of step", regressions[0], partial(add_up, 1))
    outcomes = pair.outcomes(partial(add_up, 1), partial(add_up, 2, pause="no number"))
    assert [type(outcome) for outcome in outcomes] == [RuntimeError, TypeError]
    assert "Process 1 failed with TypeError" in str(outcomes[0])
    assert pair.results(partial(add_up, 1), partial(add_up, 2)) == [3, 3]


def test_every_estimator_is_a_collective_call():
    """Any other would take one process's part of the data for the whole."""
    for package in ("choice", "shopping", "markets", "dynamic", "auctions", "causal", "forests", "policy"):
        module = getattr(structural, package)
        for value in (getattr(module, name) for name in module.__all__):
            if inspect.isclass(value) and inspect.isfunction(getattr(value, "fit", None)):
                assert hasattr(value.fit, "is_collective"), value
            elif inspect.isfunction(value) and package in ("causal", "policy") and value.__name__ != "from_forest":
                assert hasattr(value, "is_collective"), value


def test_chains_are_shared_and_resume_in_one_process_after_two_are_killed(pair, tmp_path):
    """This ends the pair, so it is their last test."""
    sample = partial(structural.fit, models.penalised, VISITS, chains=3, warmup=100, draws=150)
    with problems_allowed():
        expected = sample()
    (first, dealt), (second, others) = pair.results(partial(counting, "structural.inference.chains", sample))
    assert (dealt[0], others[0]) == ([0, 2], [1])
    for fit in (first, second):
        np.testing.assert_array_equal(fit.estimates.draws, expected.estimates.draws)

    saving = partial(sample, checkpoint=tmp_path / "run")
    lost, left = pair.outcomes(partial(killed_in_stage, 5, saving), partial(killed_in_stage, None, saving))
    assert isinstance(lost, EOFError)
    assert isinstance(left, EOFError | RuntimeError)
    with problems_allowed():
        resumed, turns = counting("structural.inference.chains", saving)
    assert len(turns) == 1, "the warm-up was in the checkpoint"
    np.testing.assert_array_equal(resumed.estimates.draws, expected.estimates.draws)


def test_a_worker_that_ends_early_is_an_error_in_the_other(tmp_path):
    with Pair(tmp_path) as pair:
        assert pair.results(partial(add_up, 1), partial(add_up, 2)) == [3, 3]
        pair.send(1, partial(sys.exit, 1))
        pair.send(0, partial(add_up, 1))
        assert "Process 1 has ended without making this call" in str(pair.answer(0))


def test_a_worker_that_is_killed_stops_the_other(tmp_path):
    with Pair(tmp_path, heartbeat=5) as pair:
        assert pair.results(partial(add_up, 1), partial(add_up, 2)) == [3, 3]
        pair.send(1, partial(add_up, 2, pause=1000))
        pair.send(0, partial(add_up, 1))
        pair.processes[1].kill()
        assert isinstance(pair.answer(0), EOFError | RuntimeError)
        assert pair.processes[0].wait(60) != 0
        assert "heartbeat" in pair.logs[0].read_text()
