"""bemb's side of shopping_speed.py. It runs in an environment with torch, bemb and torch-choice, on the arrays given.

python benchmarks/shopping_bemb.py PANEL.npz [LEARNING_RATE BATCH_SIZE SECONDS]
"""

import json
import sys
import time
import types
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from harness import peak_gb

FACTORS, PRICE_FACTORS, PATIENCE = 60, 5, 5


def scatter_log_softmax(source: torch.Tensor, index: torch.Tensor, dim: int = -1) -> torch.Tensor:
    index = index.expand_as(source)
    empty = source.new_zeros((*source.shape[:-1], int(index.max()) + 1))
    shifted = source - empty.scatter_reduce(dim, index, source.detach(), "amax", include_self=False).gather(dim, index)
    return shifted - empty.scatter_add(dim, index, shifted.exp()).log().gather(dim, index)


def import_bemb() -> tuple[Any, Any]:
    """torch_scatter has no wheel for current PyTorch, and only one of its functions is on the training path."""
    stand_in = types.ModuleType("torch_scatter")
    vars(stand_in).update(scatter_log_softmax=scatter_log_softmax, scatter_logsumexp=None, scatter_max=None)
    if find_spec("torch_scatter") is None:
        sys.modules["torch_scatter"] = sys.modules["torch_scatter.composite"] = stand_in
    # The packages' own __init__ files import plotting and logging libraries that training does not use.
    for name in ("torch_choice", "bemb", "bemb.model"):
        package = types.ModuleType(name)
        package.__path__ = list(find_spec(name).submodule_search_locations)
        sys.modules[name] = package
    from bemb.model.bemb import BEMBFlex
    from torch_choice.data import ChoiceDataset

    return BEMBFlex, ChoiceDataset


def main(path: str, rate: float = 0.03, batch: float = 10_000, seconds: float = 50) -> None:
    model_class, dataset_class = import_bemb()
    arrays = {name: torch.as_tensor(values) for name, values in np.load(path).items()}
    users, items, category = int(arrays["users"]), len(arrays["category"]), arrays["category"]

    def dataset(part: str, rows: Any = slice(None)) -> Any:
        item, user, session = (arrays[f"{part}_{name}"][rows].long() for name in ("item", "user", "period"))
        offers = {"price_log": arrays["price"][..., None], "price_promotions": arrays["controls"]}
        return dataset_class(
            item, user_index=user, session_index=session, item_availability=arrays["available"], **offers
        )

    torch.manual_seed(0)
    sizes = {
        "lambda_item": 1,
        "theta_user": FACTORS,
        "alpha_item": FACTORS,
        "gamma_user": PRICE_FACTORS,
        "beta_item": PRICE_FACTORS,
    }
    sizes |= {"delta_item": 1, "eta_constant": arrays["controls"].shape[2]}
    terms = "lambda_item + theta_user * alpha_item + delta_item * price_log + gamma_user * beta_item * price_log"
    model_class.__init__.__globals__["pprint"] = lambda *_: None
    model = model_class(
        f"{terms} + eta_constant * price_promotions",
        dict.fromkeys(sizes, False),
        sizes,
        items,
        pred_item=True,
        prior_variance=dict.fromkeys(sizes, 1.0)
        | dict.fromkeys(("theta_user", "alpha_item", "gamma_user", "beta_item"), 0.3),
        num_users=users,
        num_sessions=len(arrays["price"]),
        num_price_obs=1,
        category_to_item={int(c): torch.nonzero(category == c)[:, 0].tolist() for c in category.unique()},
    )
    optimiser, test, count = torch.optim.Adam(model.parameters(), rate), dataset("test"), len(arrays["train_item"])
    spent, history = 0.0, []
    while spent < seconds and (len(history) < PATIENCE or max(history[-PATIENCE:]) == max(history)):
        began = time.perf_counter()
        for rows in torch.randperm(count).split(int(batch)):
            optimiser.zero_grad()
            (-bound(model, dataset("train", rows), count / len(rows))).backward()
            optimiser.step()
        spent += time.perf_counter() - began
        with torch.no_grad():
            history.append((float(model(test, "log_prob", "item_index", deterministic=True).mean()), spent))
        print(history[-1], file=sys.stderr)
    print(json.dumps({"item": max(history)[0], "first": max(history)[1], "peak_gb": peak_gb()}))


def bound(model: Any, batch: Any, weight: float) -> torch.Tensor:
    """`model.elbo`, with the minibatch weighted up to the whole data, which bemb leaves out."""
    draw = model.sample_coefficient_dictionary(1)
    fit = model(batch, "log_prob", "item_index", deterministic=False, sample_dict=draw).sum()
    return weight * fit + model.log_prior(batch, draw).mean() - model.log_variational(draw).mean()


if __name__ == "__main__":
    main(sys.argv[1], *map(float, sys.argv[2:]))
