"""The NumPyro model of entry, scores and clicks.

An advertiser enters a query with its own probability. Its log score is its own mean, plus a shock that the query
shares, plus a shock of its own. Its expected clicks are its clickability, times its position's effect, times its score
over its median score to the power `score_signal`. Without that last term, ads that rise because they suit the query
would make the top positions look better than they are.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit, logit

from structural.auctions.position.evidence import Evidence
from structural.inference.estimates import Variable

SITES = ("entry", "score", "score_sd", "query_variance", "clickability", "position", "score_signal")


def position_model(data: Mapping[str, Any]) -> None:
    """The NumPyro function. `data` comes from `PositionAuction.prepare`."""
    advertisers, slots, _ = data["shown"].shape
    sizes = dict(zip(SITES, (advertisers,) * 3 + (1, advertisers, slots - 1, 1), strict=True))
    sites = {
        name: numpyro.sample(name, data["priors"][name].expand([size]).to_event(1))
        for name, size in sizes.items()
        if size
    }
    entries = dist.Binomial(data["queries"], logits=sites["entry"])
    numpyro.sample("entered", entries.to_event(1), obs=data["entered"])

    rows, variance = data["informative"], jnp.exp(2 * sites["score_sd"]) + data["leftover"]
    means = dist.Normal(sites["score"], jnp.sqrt(variance / rows))
    numpyro.sample("score_mean", means.to_event(1), obs=data["score_mean"])
    numpyro.factor("score_variance", -((rows - 1) * (jnp.log(variance) + data["score_variance"] / variance)).sum() / 2)
    numpyro.sample(
        "score_covariance",
        dist.Normal(sites["query_variance"][0], data["query_variance"][1]),
        obs=data["query_variance"][0],
    )

    # Each position keeps a share of the clicks of the one above.
    effects = jnp.cumsum(jnp.append(0.0, jax.nn.log_sigmoid(sites.get("position", jnp.zeros(0)))))
    log_rates = sites["clickability"][:, None, None] + effects[:, None] + sites["score_signal"] * data["shock"]
    numpyro.factor("clicks", (data["clicks"] * log_rates - data["shown"] * jnp.exp(log_rates)).sum())


def rough_estimates(evidence: Evidence) -> dict[str, np.ndarray]:
    rate = evidence.clicks.sum() / evidence.shown.sum()
    own_variance = np.maximum(evidence.score_variance - evidence.leftover, 0.01 * evidence.score_variance)
    typical = np.sum((evidence.entered - 1) * np.log(own_variance)) / max(np.sum(evidence.entered - 1), 1)
    return {
        "entry": logit((evidence.entered + 0.5) / (evidence.queries + 1)),
        "score": evidence.score_mean,
        "score_sd": np.where(evidence.entered > 5, np.log(own_variance), typical) / 2,
        "query_variance": evidence.query_variance[:1],
        "clickability": np.log((evidence.clicks.sum(axis=(1, 2)) + rate) / (evidence.shown.sum(axis=(1, 2)) + 1)),
        "position": np.ones(evidence.shown.shape[1] - 1),
        "score_signal": np.zeros(1),
    }


def model_data(evidence: Evidence, replaced: Mapping[str, Any]) -> dict[str, Any]:
    rough = rough_estimates(evidence)
    top_rate = (evidence.clicks[:, 0].sum() + 0.5) / evidence.shown[:, 0].sum()
    # An advertiser that is seldom shown is presumed to be clicked in proportion to its score.
    relative_score = rough["score"] - np.average(rough["score"], weights=evidence.shown[:, 0].sum(axis=1))
    moments = {
        "entry": (0.0, 4.0),
        "score": (rough["score"].mean(), 10.0 + np.ptp(rough["score"])),
        "score_sd": (np.median(rough["score_sd"]), 1.5),
        "query_variance": (0.0, 10.0),
        "clickability": (np.log(top_rate) + np.clip(relative_score, -2, 2), 1.0),
        "position": (0.7, 1.2),
        "score_signal": (0.5, 1.0),
    }
    priors = {name: replaced.get(name) or dist.Normal(*map(np.asarray, moments[name])) for name in SITES}
    return {name: np.asarray(value, float) for name, value in vars(evidence).items()} | {"priors": priors}


def report(sites: Mapping[str, np.ndarray], advertisers: tuple[Any, ...]) -> tuple[list[Variable], np.ndarray]:
    """The summary's rows, from `sites[name][chain, draw, :]`."""
    own, kept = (("advertiser", advertisers),), sites.get("position", sites["entry"][..., :0])
    rows = {
        Variable("position", (("slot", tuple(range(2, kept.shape[-1] + 2))),)): np.cumprod(expit(kept), axis=-1),
        Variable("score_signal"): sites["score_signal"],
        Variable("query_sd"): np.sqrt(np.maximum(sites["query_variance"], 0.0)),
        Variable("clickability", own): np.exp(sites["clickability"]),
        Variable("score", own): np.exp(sites["score"]),
        Variable("score_sd", own): np.exp(sites["score_sd"]),
        Variable("entry", own): expit(sites["entry"]),
    }
    return [variable for variable, part in rows.items() if part.size], np.concatenate(list(rows.values()), axis=-1)
