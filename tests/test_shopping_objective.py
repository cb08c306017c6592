"""Each shortcut of the row-wise objectives, against the NumPyro model or dense linear algebra."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats
from scipy.linalg import block_diag
from scipy.optimize import brentq
from scipy.special import expit, softmax

from structural import datasets, shopping
from structural.inference import Settings
from structural.inference.rowwise import Normal, user_blocks
from structural.numerics.precision import in_float64
from structural.shopping import category_stage, corrections, item_stage, nudges, timing
from structural.shopping.blocks import Shelves
from structural.shopping.posterior import Draws, Pooled, Posterior, Sampler
from structural.shopping.program import shopping_model
from structural.shopping.residuals import Residuals
from structural.shopping.tastes import Aisle

MODEL = shopping.NestedFactorization(2, 1, category_factors=1, controls=["mailer", "size"], demographics=["income"])


@pytest.fixture(scope="module")
def case():
    """Uneven categories, stock-outs and every kind of table, at a random point."""
    whole = datasets.simulate_shopping(12, 2, 5, 6, trips=8, out_of_stock=0.2)
    items = whole.items.query("item < 7").assign(size=lambda table: table.item % 3)
    data = shopping.ShoppingData(
        whole.trips, whole.purchases.query("item < 7"), whole.prices.query("item < 7"), items, whole.users
    )
    problem, arrays, rng = MODEL.problem(data, Settings()), MODEL.prepare(data), np.random.default_rng(0)
    values = {
        t.name: 0.5 * rng.standard_normal((arrays.sizes.get(t.axis, 1), t.width), np.float32) for t in arrays.tables
    }
    values["lambda"] = expit(values["lambda"])
    ones = {table.scale_name: np.ones(table.scales) for table in arrays.tables if table.scales}

    def terms(values):
        trace = handlers.trace(handlers.substitute(shopping_model, values | ones)).get_trace(arrays)
        return {name: trace[name]["fn"].log_prob(trace[name]["value"]).sum() for name in ("chosen", "bought")}

    exact = jax.jit(lambda values: (terms(values), jax.jacrev(terms)(values)))(values)
    return problem, values, *exact


def known(problem, users):
    return {"one": np.ones((len(users), 1), np.float32), "demographics": problem.inputs.demographics[users]}


class FixedLuck:
    def uniform(self, shape):
        return jnp.linspace(0, 0.99, shape[0])


def item_derivatives(problem, values, width):
    """The stage's value and written-out slopes, and the slopes of that value by differentiation."""
    sizes, users = np.diff(problem.inputs.panel.category_starts), np.arange(12)
    starts = np.append(0, np.cumsum(-(-sizes // width)))
    slots = np.concatenate([start * width + np.arange(size) for start, size in zip(starts, sizes, strict=False)])
    places = np.full(starts[-1] * width, -1, np.int32)
    places[slots] = np.arange(7)
    shelves = Shelves(places.reshape(-1, width), starts)
    records = jax.tree.map(jnp.asarray, item_stage.purchase_blocks(problem.inputs, shelves, users[None])[0][0])
    arrays = jax.tree.map(jnp.asarray, item_stage.offers(problem.design, problem.inputs, shelves, None))
    stage = item_stage.ItemStage((), None, (), problem.structure, width < 5)

    def predictors(values):
        taste, others = stage.predictors(values | known(problem, users), records, arrays)
        return taste + values["residual"][:, places].reshape(-1, width)[records.pairs], others

    def likelihood(inputs):
        return stage.likelihood(*inputs, records, arrays, FixedLuck(), jnp.zeros(len(records.pairs)))

    def both(values):
        inputs, pull = jax.vjp(predictors, values)
        found = likelihood(inputs)
        return (
            found.value,
            pull((found.total, found.others))[0],
            pull(jax.grad(lambda own: likelihood(own).value)(inputs))[0],
        )

    return jax.jit(both)


@pytest.mark.parametrize("width", [5, 2])
def test_the_item_stage_has_the_models_choice_likelihood_and_its_own_slopes(case, width, monkeypatch):
    # Under these weights the slopes are those of the stage's value. The real ones have their own test below.
    monkeypatch.setattr(timing, "pair_weights", lambda own, other, *_: (2 * jax.nn.sigmoid(other - own), 0 * own))
    problem, values, exact, slopes = case
    derivatives = item_derivatives(problem, values, width)
    values = values | {"timing_period": values["category_period"], "timing_season": values["period_effect"]}
    _, written, automatic = derivatives(values)
    for name in values:
        np.testing.assert_allclose(written[name], automatic[name], rtol=2e-3, atol=2e-3, err_msg=name)

    # With lambda at zero, timing says nothing of tastes, and what is left is the choice alone.
    value, written, _ = derivatives(
        values | {name: 0 * values[name] for name in ("lambda", "timing_period", "timing_season")}
    )
    for table in (table for table in problem.structure.item_tables if table.name != "lambda"):
        np.testing.assert_allclose(
            written[table.name], slopes["chosen"][table.name], rtol=2e-3, atol=2e-3, err_msg=table.name
        )
    np.testing.assert_allclose(written["residual"], slopes["chosen"]["residual"], atol=2e-3)
    halves = (float(value) - float(exact["chosen"])) / (2 * np.log(0.5))
    assert halves == pytest.approx(round(halves), abs=1e-3) and 0 < halves < len(problem.inputs.panel.purchase_item)


@pytest.mark.parametrize("purchases", [1, 4])
def test_the_timing_score_is_unbiased_and_as_variable_as_the_exact_one(purchases):
    """Over every way of placing the purchases on 12 trips, two of which have a deep deal."""
    odds = np.append(np.linspace(-0.2, 0.2, 10), [0.8, 1.1])
    ways = np.array([np.isin(np.arange(12), way) for way in itertools.combinations(range(12), purchases)])
    chances, exact = softmax(ways @ odds), ways @ odds

    def weights(level):
        return [np.asarray(part) for part in timing.pair_weights(odds[:, None] - level, odds - level, purchases, 12)]

    def score(level):
        return np.einsum("wt,ts,ws->w", ways, weights(level)[0] * (odds[:, None] - odds), ~ways) / 12

    level = brentq(lambda level: weights(level)[1].mean(), -2, 2)
    assert [chances @ score(level), chances @ score(level + 1)] == pytest.approx([0, 0], abs=1e-6)
    exact -= chances @ exact
    # The covariance with the exact score is the curvature.
    assert chances @ score(level) ** 2 == pytest.approx(chances @ (score(level) * exact), rel=0.05)
    assert np.corrcoef(score(level), exact)[0, 1] > 0.99


def test_pooled_coefficients_are_drawn_from_the_joint_normal_posterior():
    rng, scales, common = np.random.default_rng(0), np.array([0.3, 0.1]), np.array([1.0, 0.25])
    roots = 5 * rng.standard_normal((3, 3, 8))
    information, shifts = roots @ roots.mT, np.tile(rng.standard_normal(3), (40_000, 1))
    prior = np.kron(np.eye(3), np.diag(scales**2)) + np.kron(np.ones((3, 3)), np.diag(1 / common))
    covariance = np.linalg.inv(np.linalg.inv(prior) + block_diag(*information[:, 1:, 1:]))
    draws = corrections.coefficient_noise(information, shifts, scales, common, rng).reshape(len(shifts), -1)
    np.testing.assert_allclose(draws.mean(axis=0), -covariance @ (information[:, 1:, 0] * shifts[0, :, None]).ravel())
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.02 * covariance.max())


def test_a_nudged_draw_has_the_correlation_and_skew_that_the_guide_lacks():
    """The posterior is `exp(-x**2 / 2 - y**2 / 2 + 0.15 * x * y + 0.08 * x * (y**2 - 1))`, and its guide standard."""
    first, fresh = np.random.default_rng(0).standard_normal((2, 2, 400_000))
    x, y = first
    slope = np.stack([0.15 * y + 0.08 * (y**2 - 1), 0.15 * x + 0.16 * x * y])
    nudge = nudges.row_nudge(Normal(0.0, 0.0), first, slope)
    nudged = np.asarray(nudges.KEPT * first + np.sqrt(1 - nudges.KEPT**2) * fresh + nudge)
    grid = np.meshgrid(*[np.linspace(-5, 5, 201)] * 2)

    def moments(x, y):
        return np.stack([x * y, x * (y**2 - 1)]).reshape(2, -1)

    weights = softmax(np.array([0.15, 0.08]) @ moments(*grid) - (grid[0] ** 2 + grid[1] ** 2).ravel() / 2)
    np.testing.assert_allclose(moments(*nudged).mean(axis=1), moments(*grid) @ weights, rtol=0.3)


def test_the_spread_of_sensitivity_has_the_exact_posterior_of_a_normal_model():
    rng, prior, information = np.random.default_rng(0), dist.HalfNormal(0.5), 1.5
    seen, scales = rng.normal(0, np.sqrt(0.4**2 + 1 / information), 300), np.exp(np.linspace(-6, 1, 4000))
    exact = stats.norm.logpdf(seen[:, None], 0, np.sqrt(scales**2 + 1 / information)).sum(axis=0)
    exact = softmax(exact + stats.halfnorm.logpdf(scales, scale=0.5) + np.log(scales))

    def guides(scale):
        variance = 1 / (scale**-2 + information)
        return Pooled((variance * information * seen)[:, None], np.full((300, 1), np.sqrt(variance)), scale)

    fitted, levels = guides(scales[exact.argmax()]), [0.025, 0.5, 0.975]
    drawn = in_float64(corrections.spread_draws)(fitted, prior, 4000, rng)[0]
    np.testing.assert_allclose(np.quantile(drawn, levels), np.interp(levels, exact.cumsum(), scales), atol=0.015)
    np.testing.assert_allclose(fitted.under(0.2, ...), guides(0.2).under(0.2, ...))


def category_slopes(problem, values, occasions):
    panel, members = problem.inputs.panel, user_blocks(np.ones(12), 2)
    posterior = Posterior({name: Draws(value[None]) for name, value in values.items()}, {}, 1)
    sampler = Sampler(posterior, 1, 0)
    found = category_stage.exposure(
        panel, lambda at: Aisle(sampler, problem.structure, problem.design, None, problem.inputs, at), occasions, False
    )
    stage, totals = category_stage.CategoryStage((), None, (), 2), found.totals._replace(nesting=values["lambda"][:, 0])
    blocks = category_stage.visit_blocks(panel, found, members)
    return _category_slopes(
        stage,
        values,
        jax.tree.map(jnp.asarray, (blocks, totals, members, [known(problem, users) for users in members])),
    )


@jax.jit(static_argnums=0)
def _category_slopes(stage, values, arrays):
    blocks, totals, members, constants = arrays

    def surrogate(values):
        total = 0.0
        for users, records, own in zip(members, blocks, constants, strict=True):
            mine = {name: value[users] for name, value in values.items() if name.startswith("user_")}
            appeal, period = stage.predictors(values | mine | own, records, totals)
            appeal += values["category_residual"][users]
            fit = jax.lax.stop_gradient(stage.likelihood(appeal, period, records, totals, None, None))
            total += (appeal * fit.total).sum() + (period * fit.others).sum()
        return total

    return jax.grad(surrogate)(values)


def test_the_category_stage_has_the_models_slopes_and_its_sample_is_centred_on_them(case):
    problem, values, _, slopes = case
    panel = problem.inputs.panel
    found = category_slopes(problem, values, np.arange(len(panel.occasion_user)))
    for name in (*(table.name for table in problem.structure.category_tables), "category_residual", "category_period"):
        np.testing.assert_allclose(found[name], slopes["bought"][name], rtol=2e-3, atol=2e-3, err_msg=name)
    rng = np.random.default_rng(0)
    samples = [
        category_slopes(problem, values, category_stage.sampled_occasions(panel, 30, rng))["category_intercept"]
        for _ in range(40)
    ]
    assert np.std(samples, axis=0).min() > 0.01
    np.testing.assert_allclose(np.mean(samples, axis=0), found["category_intercept"], atol=0.7)


def test_predictions_are_the_models(case):
    problem, values, exact, _ = case
    panel, sampler = (
        problem.inputs.panel,
        Sampler(Posterior({name: Draws(v[None]) for name, v in values.items()}, {}, 1), 1, 0),
    )
    total = 0.0
    for category in range(2):
        aisle, mine = (
            Aisle(sampler, problem.structure, problem.design, None, problem.inputs, category),
            panel.purchase_category == category,
        )
        shares = np.concatenate(
            aisle.sweep(lambda moments: moments.choose().within[0], panel.purchase_occasion[mine]), axis=1
        )
        total += np.log(shares[panel.purchase_item[mine] - aisle.items[0], np.arange(mine.sum())]).sum()
    assert total == pytest.approx(float(exact["chosen"]), rel=1e-5)


def test_the_residuals_guide_is_the_exact_normal_posterior():
    rng, scale = np.random.default_rng(0), 1.3
    guide, factors, slope = Residuals(rng.standard_normal(4), rng.uniform(0.1, 3, 4)), *rng.standard_normal((2, 4))
    guide = guide._replace(pull=guide.pull - guide.pull.mean())
    curvature = np.diag(guide.curvature) - np.outer(guide.curvature, guide.curvature) / guide.curvature.sum()
    covariance = np.linalg.inv(np.eye(4) + scale**2 * curvature)
    mean = scale * covariance @ (guide.pull - curvature @ factors)
    given = guide.given(factors, scale, np.sum)
    np.testing.assert_allclose(scale * given.pressure, mean, atol=1e-5)
    np.testing.assert_allclose(np.diag(given.variance) + np.outer(given.along, given.along), covariance, atol=1e-5)
    divergence = (np.trace(covariance) + mean @ mean - 4 - np.linalg.slogdet(covariance)[1]) / 2
    assert guide.bound(given, scale, np.sum) == pytest.approx(-divergence, abs=1e-4)
    np.testing.assert_allclose(
        given.passed_on(slope, np.sum), covariance @ slope + (np.eye(4) - covariance) @ mean / scale, atol=1e-5
    )
