"""Simulated markets that the tests of demand from shares have in common."""

from functools import cache

from structural import datasets, markets

ROLES = {name: name for name in ("market", "item", "share", "price", "firm")}
LOGIT = markets.BLP("1 + price + quality + size")
MIXED = markets.BLP("1 + price + quality + size", {"quality": "normal"})
LOGIT_TRUTH = {"1": 0.5, "price": -1.5, "quality": 1.0, "size": 0.5}
MIXED_TRUTH = LOGIT_TRUTH | {"sd[quality]": 1.0}
RULE = markets.Quadrature(9)


def market_data(table, **roles):
    return markets.MarketData(table, **(ROLES | {"instruments": ["wage", "freight"]} | roles))


def instrumented(table, **roles):
    data = market_data(table, **roles)
    return data.with_instruments(markets.differentiation_instruments(data, "quality", "quadratic"))


@cache
def _tables():
    options = {"markets": 60, "items": 6, "firms": 3}
    mixed = datasets.simulate_markets(MIXED, MIXED_TRUTH, integration=RULE, **options)
    return datasets.simulate_markets(LOGIT, LOGIT_TRUTH, **options), mixed


def logit_table():
    return _tables()[0].copy()


def mixed_table():
    return _tables()[1].copy()


@cache
def logit_fit():
    return LOGIT.fit(market_data(logit_table()))


@cache
def mixed_fit():
    return MIXED.fit(instrumented(mixed_table(), integration=RULE))
