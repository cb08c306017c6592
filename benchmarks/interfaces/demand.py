"""Individual choices, market shares, and a model of the user's own."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import structural
from structural import choice, datasets, markets
from structural import counterfactual as cf

from .clock import Call, Clock

_ROLES = {"case": "case", "item": "item", "chosen": "chosen", "user": "user", "price": "price", "outside": "none"}
_MIXED = choice.MixedLogit("price + quality", {"price": "-lognormal", "quality": "normal"})


def _choices(clock: Clock, model: choice.ChoiceModel, items: int, users: int, study: str) -> choice.ChoiceData:
    names = [f"item{index}" for index in range(items)]
    truth = {"log_mean[price]": 0.6, "log_sd[price]": 0.25, "sd[quality]": 0.5} if model is _MIXED else {"price": -1.8}
    truth |= {"quality": 0.5} | {f"intercept[{item}]": 4 - np.log(items) for item in names}
    truth |= {f"income[{item}]": 0.1 for item in names if "income" in model.formula}
    table = datasets.simulate_choices(model, truth, items=names, users=users, cases=9, outside="none", seed=71)
    roles = ", ".join(f'{role} = "{column}"' for role, column in _ROLES.items())
    firms = ", ".join(f"{item} = {index}" for index, item in enumerate(names))
    clock.study(
        f"""data = {{ file = "data.csv", {roles} }}
        {study}
        [[counterfactual]]
        scenarios = [{{ type = "PriceChange", relative = 0.1 }}]
        [[counterfactual]]
        scenarios = [{{ type = "Merger", firms = [0, 1] }}]
        supply = {{ firms = {{ {firms} }} }}""",
        table,
    )
    return clock.time("from_long", lambda: choice.ChoiceData.from_long(table, **_ROLES))


def _choice_answers(fit: choice.ChoiceFit) -> dict[str, Call]:
    supply = cf.Bertrand({f"item{index}": index for index in range(len(fit.data.items) - 1)})
    return {
        "predict": fit.predict,
        "elasticities": fit.elasticities,
        "diversion_ratios": fit.diversion_ratios,
        "marginal_effects": lambda: fit.marginal_effects("quality"),
        "willingness_to_pay": fit.willingness_to_pay,
        "posterior_predictive": fit.posterior_predictive,
        "price change": lambda: cf.evaluate(fit, cf.PriceChange(relative=0.1)),
        "merger": lambda: cf.evaluate(fit, cf.Merger(0, 1), supply=supply),
        "merger_screens": lambda: cf.merger_screens(fit, cf.Merger(0, 1), supply=supply),
        "pass_through": lambda: cf.pass_through(fit, supply=supply),
        "optimal_prices": lambda: cf.optimal_prices(fit, ["item0"], {"item0": 1}),
    }


def logit(clock: Clock) -> None:
    """300 users x 9 cases x 5 items, each user with an income."""
    model = choice.Logit("price + quality | income")
    study = f'model = {{ type = "Logit", formula = "{model.formula}" }}\nfit = {{ method = "mle" }}'
    data = _choices(clock, model, 5, clock.size(300), study)
    fit = clock.fit("MLE", lambda: model.fit(data, "mle"))
    nested = choice.NestedLogit("price + quality", {"a": ["item0", "item1"], "b": ["item2", "item3", "item4"]})
    others = {
        "SVI": lambda: model.fit(data, "svi"),
        "MCMC": lambda: model.fit(data),
        "nested, MLE": lambda: nested.fit(data, "mle"),
        "prior_predictive": lambda: model.prior_predictive(data),
        "new item": lambda: cf.evaluate(fit, cf.Introduce("new", like="item0"), cf.Remove("item1")),
    }
    clock.each(_choice_answers(fit) | others)


def mixed_logit(clock: Clock) -> None:
    """150 users x 9 cases x 4 items, with two random tastes."""
    study = """[model]
        type = "MixedLogit"
        formula = "price + quality"
        random = { price = "-lognormal", quality = "normal" }"""
    data = _choices(clock, _MIXED, 4, clock.size(150), study)
    fit = clock.fit("MCMC", lambda: _MIXED.fit(data))
    others = {
        "predict, personal": lambda: fit.predict(personal=True),
        "user_coefficients": fit.user_coefficients,
        "MLE": lambda: _MIXED.fit(data, "mle"),
        "SVI": lambda: _MIXED.fit(data, "svi"),
    }
    clock.each(_choice_answers(fit) | others)


def many_items(clock: Clock) -> None:
    """300 users x 9 cases x 6 items. The items grow, so tables of item by item grow with their square."""
    model = choice.Logit("price + quality")
    study = f'model = {{ type = "Logit", formula = "{model.formula}" }}\nfit = {{ method = "mle" }}'
    data = _choices(clock, model, clock.size(6), 300, study)
    clock.each(_choice_answers(clock.fit("MLE", lambda: model.fit(data, "mle"), growth=2)), growth=2)


def market_shares(clock: Clock) -> None:
    """40 markets of up to 7 items, with one random taste."""
    table = datasets.simulate_markets(markets=clock.size(40), items=7, firms=3, seed=72)
    table["rivals"] = table.groupby("market")["quality"].transform(
        lambda x: ((x.values - x.values[:, None]) ** 2).sum(1)
    )
    roles = {name: name for name in ("market", "item", "share", "price", "firm")}
    columns = ", ".join(f'{name} = "{name}"' for name in roles)
    clock.study(
        f"""data = {{ file = "data.csv", {columns}, instruments = ["wage", "freight", "rivals"] }}
        model = {{ type = "BLP", formula = "1 + price + quality + size", random = {{ quality = "normal" }} }}
        counterfactual = [{{ scenarios = [{{ type = "Merger", firms = [0, 1] }}] }}]""",
        table,
    )
    data = clock.time(
        "MarketData", lambda: markets.MarketData(table, **roles, instruments=["wage", "freight", "rivals"])
    )
    model, item = markets.BLP("1 + price + quality + size", {"quality": "normal"}), data.items[0]
    fit = clock.fit("GMM", lambda: model.fit(data))
    clock.each(
        {
            "differentiation_instruments": lambda: markets.differentiation_instruments(data, "quality"),
            "optimal_instruments": lambda: markets.optimal_instruments(fit),
            "predict": lambda: fit.predict(table.assign(price=1.1 * table["price"])),
            "elasticities": fit.elasticities,
            "diversion_ratios": fit.diversion_ratios,
            "own_elasticities": fit.own_elasticities,
            "costs": fit.costs,
            "posterior_predictive": fit.posterior_predictive,
            "price change": lambda: cf.evaluate(fit, cf.PriceChange(relative={item: 0.1})),
            "merger": lambda: cf.evaluate(fit, cf.Merger(0, 1)),
            "merger_screens": lambda: cf.merger_screens(fit, cf.Merger(0, 1)),
            "pass_through": lambda: cf.pass_through(fit),
            "optimal_prices": lambda: cf.optimal_prices(fit, [item], {item: 1}, at=0),
            "MCMC": lambda: model.fit(data, "mcmc"),
        }
    )


def _sales(price: Any, store: Any, sales: Any) -> None:
    level, slope = (numpyro.sample(name, dist.Normal(0, 10)) for name in ("level", "slope"))
    shifts = numpyro.sample("shifts", dist.Normal(0, 1).expand([5]))
    mean = level + slope * price + jnp.append(0, shifts)[store]
    numpyro.sample("sales", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal(5))), obs=sales)


def custom_model(clock: Clock) -> None:
    """A regression of 700 rows, written in NumPyro."""
    rng, rows = np.random.default_rng(73), clock.size(700)
    table = pd.DataFrame({"price": rng.uniform(4, 8, rows), "store": rng.integers(6, size=rows)})
    table["sales"] = 12 - 1.5 * table["price"] + 0.2 * table["store"] + rng.normal(size=rows)
    fit = clock.fit("MCMC", lambda: structural.fit(_sales, table))
    clock.each(
        {
            "SVI": lambda: structural.fit(_sales, table, "svi"),
            "MLE": lambda: structural.fit(_sales, table, "mle"),
            "prior_predictive": lambda: structural.prior_predictive(_sales, table),
            "posterior_predictive": fit.posterior_predictive,
        }
    )
