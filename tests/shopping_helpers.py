"""The simulated truth's demand, written without the package's equations."""

import numpy as np
from scipy.special import expit, logsumexp


def true_sales(data, truth, category, scale=1.0):
    """Expected purchases and prices by `[item, occasion]`, with the prices multiplied by `scale`."""
    panel = data.panel
    items, user, period = panel.items_of(category), panel.users.to_numpy()[panel.occasion_user], panel.occasion_period
    mailer = data.prices["mailer"].to_numpy()[panel.price_rows][period, items].T
    prices = panel.prices[period, items].T * scale
    utility = truth.taste[items][:, user] - truth.sensitivity[items][:, user] * np.log(
        prices / truth.regular[items, None]
    )
    utility = np.nan_to_num(utility + truth.mailer * mailer, nan=-1e9)
    inclusive = logsumexp(utility, axis=0)
    buy = expit(truth.appeal[category, user] + truth.period[category, period] + truth.nesting[category] * inclusive)
    return np.exp(utility - inclusive) * buy * panel.occasion_trips, np.nan_to_num(prices)


def true_own_elasticities(data, truth, categories=None):
    found = []
    for category in categories or range(len(truth.nesting)):
        before = true_sales(data, truth, category)[0].sum(axis=1)
        for place, step in enumerate(1e-5 * np.eye(len(before))):
            found.append(
                (true_sales(data, truth, category, 1 + step[:, None])[0][place].sum() / before[place] - 1) / 1e-5
            )
    return np.array(found)


def true_coupon_gains(data, truth, place, fraction_off, cost):
    """By user, the change in the profit of an item of the first category."""
    before, prices = true_sales(data, truth, 0)
    after, cut = true_sales(data, truth, 0, 1 - fraction_off * np.eye(len(prices))[place, :, None])
    return np.bincount(
        data.panel.occasion_user, after[place] * (cut[place] - cost) - before[place] * (prices[place] - cost)
    )
