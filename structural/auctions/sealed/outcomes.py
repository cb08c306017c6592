"""Expected outcomes per auction under given rules, by draw."""

from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from structural.auctions.sealed.entry import distinct_rows
from structural.auctions.sealed.equilibrium import first_price_outcomes
from structural.auctions.sealed.rules import Rules
from structural.auctions.sealed.sample import Sample
from structural.auctions.sealed.second_price import second_price_outcomes
from structural.numerics.interpolation import node_weights

_CLOSED_FORM_NODES, _SOLVED_NODES, _OFFSETS = 256, 16, 8


@dataclass(frozen=True)
class Primitives:
    """`values[draw, market, group, rank]`, the shares `excluded[draw, market, group]`, and each auction's `weight`.

    `sold` is the share of the auctions held that drew a bid.
    """

    values: np.ndarray
    excluded: np.ndarray
    weight: np.ndarray
    sold: float

    @classmethod
    def of(cls, sample: Sample, values: np.ndarray, excluded: np.ndarray, usual: np.ndarray) -> "Primitives":
        """From values by cell. `usual` is the point estimate of `excluded`."""
        table = np.empty((len(values), *usual.shape, values.shape[-1]))
        sizes, excluded = sample.sizes, excluded.copy()
        for group in range(usual.shape[1]):
            own = sample.cells[:, 1] == group
            markets, weights = sample.cells[own, 0], sizes[own] / sizes[own].sum()
            # A group that a market never saw would bring the values that it has elsewhere.
            table[:, :, group] = (weights @ values[:, own])[:, None]
            table[:, markets, group] = values[:, own]
            absent = [market.potential is not None and not market.potential[group] for market in sample.markets]
            excluded[:, absent, group] = (excluded[:, markets, group] @ weights)[:, None]
        # An auction with a bid stands also for those like it that had none, and so left no row.
        sold = 1 - np.prod(usual[sample.market] ** sample.bidders, axis=1)
        weight = (sample.market >= 0) / sold
        return cls(table, excluded, weight / weight.sum(), float((sample.market >= 0).sum() / weight.sum()))


@dataclass(frozen=True)
class Totals:
    """By draw, question and group, in signed money: `wins`, the `value` won, bidders' `surplus`, and the seller's
    `outside` value of what was sold. `regret` is by draw, and NaN if no equilibrium had to be computed."""

    wins: np.ndarray
    value: np.ndarray
    surplus: np.ndarray
    outside: np.ndarray
    regret: np.ndarray

    @property
    def revenue(self) -> np.ndarray:
        return (self.value - self.surplus).sum(axis=-1)


def needs_solver(rules: Rules) -> bool:
    return rules.format == "first_price" and bool(((rules.bidders > 0).sum(axis=1) > 1).any())


def expected_outcomes(
    primitives: Primitives, rules: Rules, prices: np.ndarray, outside: np.ndarray, bar: tqdm
) -> Totals:
    """With `prices[question] * rules.reserve` as the reserves. Auctions that are the same game are solved once."""
    draws, groups = len(primitives.values), rules.factor.size
    sums, regret = np.zeros((4, draws, prices.size, groups)), np.full(draws, np.nan)
    games = _games(rules)
    bar.total = (bar.total or 0) + len(games)
    for auctions in games:
        counts, weight = rules.bidders[auctions[0]], primitives.weight[auctions]
        if rules.sample.markets[0].potential is None:
            # Bidders who cannot tell how many rivals an item will draw take any item to be as likely to draw this many.
            auctions = np.flatnonzero(rules.sample.market == rules.sample.market[auctions[0]])
            weight = weight.sum() * primitives.weight[auctions] / primitives.weight[auctions].sum()
        present = np.flatnonzero(counts)
        found, gain = _solve_game(primitives, rules, auctions, weight, counts, prices, outside)
        sums[..., present] += found
        regret = np.fmax(regret, gain)
        bar.update()
    return Totals(sums[0], sums[1], sums[2], sums[3], regret)


def _games(rules: Rules) -> list[np.ndarray]:
    """The auctions of each distinct game. A preference makes the game depend on how far values lie from zero."""
    sample = rules.sample
    auctions = np.flatnonzero((sample.market >= 0) & rules.bidders.any(axis=1))
    if not auctions.size:
        return []
    offset = (sample.shift / sample.scale)[auctions] * (rules.factor != 1).any()
    band = np.searchsorted(np.quantile(offset, np.arange(1, _OFFSETS) / _OFFSETS), offset)
    codes = distinct_rows(np.column_stack([sample.market[auctions], rules.bidders[auctions], band]))[0]
    return np.split(auctions[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes))[:-1])


def _solve_game(
    primitives: Primitives,
    rules: Rules,
    auctions: np.ndarray,
    weight: np.ndarray,
    counts: np.ndarray,
    prices: np.ndarray,
    outside: np.ndarray,
) -> tuple[np.ndarray, np.ndarray | float]:
    sample, present = rules.sample, np.flatnonzero(counts)
    counts, factor, shift, scale = (
        counts[present],
        rules.factor[present],
        sample.shift[auctions],
        sample.scale[auctions],
    )
    market = sample.market[auctions[0]]
    # A favoured bidder bids as one would whose value was higher by the same factor.
    offset = weight @ shift / (weight @ scale)
    values = factor[:, None] * primitives.values[:, market, present] + (factor[:, None] - 1) * offset
    excluded = primitives.excluded[:, market, present]
    reserves = (prices[:, None] * rules.reserve[auctions] - shift) / scale
    reserves = np.clip(reserves, values.min() if counts.sum() > 1 else None, values.max())
    solved = rules.format == "first_price" and present.size > 1
    nodes = _nodes(reserves, max(_SOLVED_NODES if solved else _CLOSED_FORM_NODES, prices.size))
    regret: np.ndarray | float = np.nan
    if solved:
        (wins, won, surplus), regret = first_price_outcomes(values, excluded, counts, nodes)
        regret = np.nan_to_num(regret, nan=np.inf, posinf=np.inf)
    else:
        wins, won, surplus = second_price_outcomes(values, excluded, counts, nodes)

    def total(outcome: np.ndarray, amount: np.ndarray | float) -> np.ndarray:
        weights = np.stack([node_weights(row, weight * amount, nodes) for row in reserves])
        return weights @ outcome.swapaxes(1, 2)

    value = (total(wins, shift) + total(won, scale)) / factor
    return np.stack([total(wins, 1.0), value, total(surplus, scale) / factor, total(wins, outside[auctions])]), regret


def _nodes(reserves: np.ndarray, limit: int) -> np.ndarray:
    """The standardised reserves at which to solve: all of them if they are few."""
    distinct = np.unique(np.round(reserves, 11))
    if distinct.size <= limit:
        return distinct
    # Half follow the auctions, and half keep the gaps short where auctions are few.
    even = np.linspace(*np.quantile(distinct, [0.01, 0.99]), limit // 2)
    return np.unique(np.append(np.quantile(distinct, np.linspace(0, 1, limit // 2)), even))
