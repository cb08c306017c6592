"""Fit the item stage, then the category stage at the inclusive values that it implies."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import biject_to

from structural.inference.rowwise import stratified_normals, user_blocks
from structural.inference.settings import Settings
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads, progress_bar
from structural.results.result import Finding
from structural.shopping import corrections, nudges, starts
from structural.shopping.blocks import Shelves, by_user
from structural.shopping.category_stage import CategoryStage, exposure, occasion_limit, sampled_occasions, visit_blocks
from structural.shopping.design import Design, Inputs
from structural.shopping.information import category_information
from structural.shopping.item_stage import ItemStage, Purchases, offers, purchase_blocks
from structural.shopping.posterior import Draws, Marginals, Pooled, Posterior, ResidualGuides, Sampler
from structural.shopping.runs import Earlier, Run
from structural.shopping.stage import Settled, Shared
from structural.shopping.structure import Structure
from structural.shopping.tastes import Affinity, Aisle

# Entries in a step's typical array. Beyond this its scratch memory passes 32 MB, which glibc maps afresh at every call.
_BLOCK_CELLS = 300_000
# Users' own appeal soaks up most of the noise in their inclusive values, so a mirrored pair of draws is enough.
_LIFT_DRAWS, _SCORE_DRAWS = 2, 6


class StageFit(NamedTuple):
    """`guides` are the shared parameters as the optimiser had them, from which other users can be fitted later."""

    posterior: Posterior
    guides: dict[str, Any]
    trace: pd.DataFrame
    findings: list[Finding]


@dataclass(frozen=True)
class Problem:
    structure: Structure
    design: Design
    affinity: Affinity | None
    inputs: Inputs
    priors: dict[str, Any]
    settings: Settings

    def solve(self, earlier: Earlier | None = None) -> tuple[Posterior, dict[str, StageFit]]:
        rng = np.random.default_rng(self.settings.seed)
        items = self.fit_items(rng, earlier)
        both = self.fit_categories(items.posterior, rng, earlier and earlier.shared("category"))
        tables = (*self.structure.item_tables, *self.structure.category_tables, *self.structure.wide_tables(1, 1))
        by_user = [table.name for table in tables if table.axis == "user"]
        return earlier.joined(both.posterior, by_user) if earlier else both.posterior, {"item": items, "category": both}

    def fit_items(self, rng: np.random.Generator, earlier: Earlier | None = None) -> StageFit:
        """With an `earlier` fit, only the users' own tables are fitted."""
        panel, structure, frozen = self.inputs.panel, self.structure, earlier and earlier.shared("item")
        purchases = np.bincount(panel.purchase_category, minlength=len(panel.categories))
        shelves = Shelves.of(panel.category_starts, purchases)
        spans, width = np.diff(shelves.starts), shelves.items.shape[1]
        loads = np.bincount(panel.purchase_user, spans[panel.purchase_category], len(panel.users))
        members = user_blocks(loads, max(loads.sum() * width, len(loads) * shelves.items.size / 2) / _BLOCK_CELLS)
        records, pairs = purchase_blocks(self.inputs, shelves, members)
        what = f"A residual for each of {sum(pairs) * width:,} pairs of user and item"
        require_memory(
            2.2 * sum(pairs) * width * structure.residual, what, "Use narrower categories, or residual=False."
        )
        residual = structure.wide_tables(len(panel.items), len(spans))[0]
        timing = structure.timing_tables(len(spans))
        stage = ItemStage(
            *((*structure.item_tables, *timing), residual, self._sizes(members), structure, bool(spans.max() > 1)),
            nudged_below=0.0 if frozen or not structure.users_differ else nudges.starting_rate(len(members)),
        )
        arrays = offers(self.design, self.inputs, shelves, None if self.affinity is None else self.affinity.items)
        run = Run(self, stage, members, records, arrays, (len(records[0].pairs), width), frozen, rng)
        if frozen is None:
            run.start(
                starts.item_starts(panel, structure.factors, rng)
                | starts.price_starts(self.inputs, structure.price_factors, rng)
            )
        solution = run.solve("The item stage")
        tables, scales = run.tables(solution)
        period_scale = scales[timing[1].name].item()
        for table in timing:
            del tables[table.name], scales[table.name]
        if structure.residual:
            tables["residual"] = _item_residuals(solution.settled, records, pairs, members, shelves)
        if structure.random_price:
            own = tables["user_sensitivity"]
            tables["user_sensitivity"] = Pooled(own.loc, own.scale, scales["user_sensitivity"].item())
        if earlier:
            tables |= {t.name: earlier.posterior.tables[t.name] for t in structure.item_tables if t.axis != "user"}
        else:
            tables |= self._price_draws(tables, scales, period_scale, rng)
            if structure.random_price:
                tables["log_sensitivity"], scales["user_sensitivity"] = self._spread_draws(tables, rng)
        moments = earlier.posterior.price_moments if earlier else self.inputs.price_moments
        posterior = Posterior(tables, scales, self.count, price_moments=moments)
        return StageFit(posterior, _plain(solution.shared), solution.trace, [solution.finding("The item stage")])

    def fit_categories(self, items: Posterior, rng: np.random.Generator, frozen: Shared | None = None) -> StageFit:
        panel, structure = self.inputs.panel, self.structure
        occasions = sampled_occasions(panel, occasion_limit(panel), rng)
        sampler = Sampler(items, _LIFT_DRAWS, self.settings.seed)
        found = exposure(
            panel,
            lambda at: self._aisle(sampler, at),
            occasions,
            self.settings.progress,
        )
        loads = np.bincount(panel.occasion_user[occasions], minlength=len(panel.users))
        members = user_blocks(loads, found.lift.size / _BLOCK_CELLS / 2)
        records = visit_blocks(panel, found, members)
        _, residual, by_period = structure.wide_tables(len(panel.items), len(panel.categories))
        stage = CategoryStage((*structure.category_tables, by_period), residual, self._sizes(members), len(members))
        nesting = (
            items.tables["lambda"].values.mean(axis=0)[:, 0]
            if structure.nested
            else np.ones(len(found.lift), np.float32)
        )
        totals = found.totals._replace(
            nesting=nesting, affinity=None if self.affinity is None else self.affinity.categories
        )
        run = Run(self, stage, members, records, totals, records[0].bought.shape, frozen, rng)
        if frozen is None:
            run.start(starts.category_starts(found.bought, panel.user_trips, structure.category_factors, rng))
        solution = run.solve("The category stage")
        tables, scales = run.tables(solution)
        if structure.residual:
            parts = (by_user([block.residuals[part] for block in solution.settled], members) for part in (0, 1))
            tables["category_residual"] = ResidualGuides(*parts)
        tables["category_affinity"] = self._own_draws("category_affinity", tables["category_affinity"], self.count, rng)
        slopes = None
        if structure.nested and frozen is None:
            period, scale = (
                tables["period_effect"].loc + tables["category_period"].loc,
                scales["category_period"].item(),
            )
            slopes = corrections.period_slopes(records, period, totals.offered, nesting, scale).astype(np.float32)
        posterior = Posterior(items.tables | tables, items.scales | scales, self.count, slopes, items.price_moments)
        findings = [solution.finding("The category stage")]
        if len(occasions) < len(panel.occasion_user):
            share = len(occasions) / len(panel.occasion_user)
            findings.append(
                Finding(f"The category stage used every purchase, and a weighted {share:.0%} of the trips.")
            )
        return StageFit(posterior, _plain(solution.shared), solution.trace, findings)

    @property
    def count(self) -> int:
        return self.settings.chains * self.settings.kept

    def _sizes(self, members: np.ndarray) -> tuple[tuple[str, int], ...]:
        panel = self.inputs.panel
        counts = (members.shape[1], len(panel.items), len(panel.categories), len(panel.periods))
        return tuple(zip(("user", "item", "category", "period"), counts, strict=True))

    def _own_draws(self, name: str, guide: Marginals, count: int, rng: np.random.Generator) -> Any:
        """Draws of a table with its own prior, whose guide is on the unconstrained scale."""
        if not guide.loc.size:
            return guide
        noise = stratified_normals(count, guide.loc.size, rng).reshape(count, *guide.loc.shape)
        return Draws(_constrained(guide.loc + guide.scale * noise, self.priors[name]))

    def _information(self, guides: Posterior, period_scale: float, rng: np.random.Generator) -> list[np.ndarray]:
        samplers = [Sampler(guides, _SCORE_DRAWS, self.settings.seed + half) for half in (0, 1)]
        purchases = self.inputs.panel.purchases_by_category

        def of(task: tuple[int, np.random.Generator]) -> tuple[np.ndarray, float]:
            aisles = [self._aisle(sampler, task[0]) for sampler in samplers]
            return category_information(aisles, purchases[task[0]], period_scale, task[1])

        with progress_bar("Intervals", len(purchases), self.settings.progress) as bar:
            found = map_threads(of, enumerate(rng.spawn(len(purchases))), bar)
        return [np.stack(part) for part in zip(*found, strict=True)]

    def _price_draws(
        self, tables: dict[str, Any], scales: dict[str, Any], period_scale: float, rng: np.random.Generator
    ) -> dict[str, Any]:
        """The common coefficients stay at their estimates, and the categories' own carry the error of each sum."""
        structure, count = self.structure, self.count
        names = ("log_sensitivity", *structure.control_names)
        found = {name: self._own_draws(name, tables[name], count, rng) for name in (*names, "affinity", "lambda")}
        information, missing = self._information(Posterior(tables | found, scales, count), period_scale, rng)
        units = np.array([1.0, *structure.control_units.tolist()])
        spreads = units * np.append(
            scales["category_sensitivity"], np.resize(scales.get("category_controls", 1), len(names) - 1)
        )
        shifts = np.zeros((count, len(information)))
        if structure.nested:
            peak = found["lambda"].values.mean(axis=0, dtype=float)[:, 0]
            precision = corrections.nesting_precisions(peak, information, missing, spreads)
            draws = corrections.nesting_draws(peak, precision, self.priors["lambda"], count, rng)
            found["lambda"], shifts = Draws(draws[..., None].astype(np.float32)), draws - peak
        precisions = [corrections.prior_precision(self.priors[name], found[name].values) for name in names]
        noise = (
            corrections.coefficient_noise(information, shifts, spreads, precisions + (10 * units) ** -2, rng) / units
        )
        for name, columns in (("category_sensitivity", slice(1)), ("category_controls", slice(1, None))):
            found[name] = Draws((tables[name].loc + noise[..., columns]).astype(np.float32))
        return found | {name: Draws(np.full_like(found[name].values, found[name].values.mean())) for name in names}

    def _spread_draws(self, tables: dict[str, Any], rng: np.random.Generator) -> tuple[Draws, np.ndarray]:
        """The data fix users' mean sensitivity better than its spread, so the mean of its log offsets each draw."""
        prior = self.priors["sd[user_sensitivity]"]
        scale, rise = corrections.spread_draws(tables["user_sensitivity"], prior, self.count, rng)
        level = tables["log_sensitivity"].values - rise[:, None, None] / 2
        return Draws(level.astype(np.float32)), scale[:, None, None].astype(np.float32)

    def _aisle(self, sampler: Sampler, category: int) -> Aisle:
        return Aisle(sampler, self.structure, self.design, self.affinity, self.inputs, category)


def _item_residuals(
    settled: list[Settled], records: list[Purchases], pairs: list[int], members: np.ndarray, shelves: Shelves
) -> ResidualGuides:
    """`pairs` counts each block's real rows."""

    def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([part[:count] for part, count in zip(parts, pairs, strict=True)])

    slot, shelf = np.divmod(joined(block.pairs for block in records), len(shelves.items))
    keys = shelf.astype(np.int64) * 2**32 + members[np.repeat(np.arange(len(pairs)), pairs), slot]
    rows = np.argsort(keys).astype(np.int32)
    parts = [joined(block.residuals[part] for block in settled) for part in (0, 1)]
    settled.clear()
    return ResidualGuides(parts[0], parts[1], joined(block.mean_prices for block in records), shelves, keys[rows], rows)


def _plain(shared: Shared) -> dict[str, Any]:
    return {"guides": {axis: tuple(guide) for axis, guide in shared.guides.items()}, "log_scales": shared.log_scales}


def _constrained(raw: np.ndarray, prior: dist.Distribution) -> np.ndarray:
    return np.asarray(raw if prior.support is dist.constraints.real else biject_to(prior.support)(raw), np.float32)
