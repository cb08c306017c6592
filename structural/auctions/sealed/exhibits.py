"""What a first-price fit shows bid by bid: its plot, its predictive check and its ArviZ groups."""

from typing import TYPE_CHECKING

import numpy as np

from structural.auctions.sealed.ranks import RANKS
from structural.numerics.interpolation import interpolate_rows
from structural.results import plots
from structural.results.checks import PredictiveCheck
from structural.results.intervals import quantiles, tails

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from structural.auctions.sealed.fits import FirstPriceFit

_COLOURS = (plots.INK, plots.ACCENT, "#3f8f5b", "#d08b1f")
_STATISTICS = ("10% bid", "median bid", "90% bid", "median winning bid", "median gap to the runner-up")


def _in_money(fit: "FirstPriceFit", standard: np.ndarray) -> np.ndarray:
    auction = fit.data.auctions[0]
    return fit.sample.sign * (fit.sample.shift[auction] + fit.sample.scale[auction] * standard)


def _standard_draw(fit: "FirstPriceFit", row: int, rng: np.random.Generator) -> np.ndarray:
    standard = np.full(fit.sample.cell.size, np.nan)
    for curve, rows in zip(fit.bids[row], fit.cell_rows, strict=True):
        standard[rows] = np.interp(rng.random(rows.size), RANKS, curve)
    return standard


def simulated_bids(fit: "FirstPriceFit", row: int, rng: np.random.Generator) -> np.ndarray:
    return _in_money(fit, _standard_draw(fit, row, rng))


def _at_each_bid(fit: "FirstPriceFit", nodes: np.ndarray, curves: np.ndarray) -> np.ndarray:
    found = np.full((len(nodes), fit.sample.cell.size), np.nan)
    for cell, rows in enumerate(fit.cell_rows):
        found[:, rows] = interpolate_rows(fit.sample.standard[rows], nodes[:, cell], curves[:, cell])
    return found


def value_draws(fit: "FirstPriceFit") -> np.ndarray:
    margins = fit.margin_factors * _at_each_bid(fit, fit.bids[1:], fit.values[1:] - fit.bids[1:])
    return _in_money(fit, fit.sample.standard + margins)


def log_densities(fit: "FirstPriceFit") -> np.ndarray:
    """By draw and bid. A bid just outside a draw's support has the density of the nearest end."""
    bids = fit.bids[1:]
    log_slopes = np.log(np.maximum(np.diff(bids) / np.diff(RANKS), 1e-12))
    return -_at_each_bid(fit, (bids[..., 1:] + bids[..., :-1]) / 2, log_slopes) - np.log(
        fit.sample.scale[fit.data.auctions[0]]
    )


def check_bids(fit: "FirstPriceFit", rows: np.ndarray, seed: int) -> PredictiveCheck:
    """Statistics are of standardised bids, expressed in money at the median auction."""
    sample, rng = fit.sample, np.random.default_rng(seed)
    used = np.flatnonzero(sample.cell >= 0)
    used = used[np.argsort(fit.data.auctions[0][used], kind="stable")]
    sizes = np.unique(fit.data.auctions[0][used], return_counts=True)[1]
    starts = np.cumsum(sizes) - sizes
    blocks = [used[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes[sizes > 1])]
    shift, scale = np.median(sample.shift), np.median(sample.scale)

    def statistics(standard: np.ndarray) -> np.ndarray:
        best = np.vstack([np.sort(standard[block], axis=1)[:, -2:] for block in blocks])
        levels = np.sort(sample.sign * (shift + scale * np.quantile(standard[used], [0.1, 0.5, 0.9])))
        return np.array(
            [*levels, sample.sign * (shift + scale * np.median(best[:, 1])), scale * np.median(np.diff(best))]
        )

    simulated = np.stack([statistics(_standard_draw(fit, row, rng)) for row in rows])
    return PredictiveCheck("posterior", _STATISTICS, statistics(sample.standard), simulated)


def bid_figure(fit: "FirstPriceFit", level: float) -> "Figure":
    sample, (figure, (strategy, spread)) = fit.sample, plots.new_figure(2, 3.6, width=4.2)
    # The last ranks can hold values many times the rest, and would flatten the picture.
    shown, word = (RANKS > 0.005) & (RANKS < 0.98), "value" if sample.sign > 0 else "cost"
    ranks = RANKS[shown] if sample.sign > 0 else 1 - RANKS[shown]
    commonest = np.sort(np.argsort([-rows.size for rows in fit.cell_rows], kind="stable")[: len(_COLOURS)])
    for cell, colour in zip(commonest, _COLOURS, strict=False):
        auctions = fit.data.auctions[0][fit.cell_rows[cell]] if sample.binding else sample.market >= 0
        shift, scale = np.median(sample.shift[auctions]), np.median(sample.scale[auctions])
        bids, values = (sample.sign * (shift + scale * part[:, cell, shown]) for part in (fit.bids, fit.values))
        lower, upper = quantiles(values[1:], tails(level))
        strategy.fill_betweenx(bids[0], lower, upper, color=colour, alpha=0.2, linewidth=0)
        strategy.plot(values[0], bids[0], color=colour, label=plots.text(_cell_label(fit, cell)))
        spread.fill_between(ranks, lower, upper, color=colour, alpha=0.2, linewidth=0)
        spread.plot(ranks, values[0], color=colour)
        spread.plot(ranks, bids[0], color=colour, linestyle="--", linewidth=1)
    strategy.axline((bids[0, 0], bids[0, 0]), slope=1, color=plots.GREY, linewidth=0.8)
    strategy.set(xlabel=word.capitalize(), ylabel="Bid")
    strategy.set_title(f"Bid against {word} at the median auction ({level:.0%} bands)", loc="left", fontsize=10)
    strategy.locator_params(axis="x", nbins=4)
    strategy.legend(frameon=False, fontsize=8)
    spread.set_xlabel("Quantile")
    spread.set_title(f"Quantiles of {word}s, and of bids (dashed)", loc="left", fontsize=10)
    return figure


def _cell_label(fit: "FirstPriceFit", cell: int) -> str:
    market, group = fit.sample.cells[cell]
    potential, labels = fit.sample.markets[market].potential, fit.data.groups[1]
    if potential is None:
        return "All bidders"
    if fit.data.group is None:
        return f"{potential.sum()} bidders"
    return f"{labels[group]}, among " + " + ".join(
        f"{n} {label}" for n, label in zip(potential, labels, strict=True) if n
    )
