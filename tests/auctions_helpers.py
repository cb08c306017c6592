"""What the auction tests share."""

import dataclasses
import json

import numpy as np
from conftest import shared_file

from structural import auctions
from structural.auctions.sealed.ranks import RANKS


def auction_reference(name):
    return next(case for case in json.loads(shared_file("reference/dynamic.json").read_text()) if case["id"] == name)


def bid_data(table, **roles):
    usual = {"auction": "auction", "bid": "bid"} | {name: name for name in ("group", "reserve") if name in table}
    return auctions.BidData(table, **(usual | ({"covariates": ["size"]} if "size" in table else {}) | roles))


def kernel_fit(table, model=None, **roles):
    return (model or auctions.FirstPrice()).fit(bid_data(table, **roles), "gpv", draws=25)


def with_true_values(fit, *quantile_functions):
    """The fit with each group's estimated values replaced by exact ones, to test the counterfactuals alone."""
    exact = np.stack([quantile_functions[group](RANKS) for group in fit.sample.cells[:, 1]]) / fit.sample.scale[0]
    return dataclasses.replace(fit, values=np.broadcast_to(exact, fit.values.shape))


def total(outcome, quantity="revenue", world="counterfactual", item="all"):
    return outcome.summary().loc[(quantity, item), world]


def relative_rmse(fit, table):
    return np.sqrt(np.mean((fit.valuations()["estimate"] - table["value"]) ** 2)) / np.ptp(table["value"])


def uniform_revenue(bidders, reserve):
    return (bidders - 1) / (bidders + 1) + reserve**bidders - 2 * bidders * reserve ** (bidders + 1) / (bidders + 1)
