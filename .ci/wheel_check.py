"""Run against an installed wheel: a saved fit opens in whichever ArviZ this Python gets."""

import sys

import arviz as az
import matplotlib

import structural
from structural import choice

matplotlib.use("agg")
mixed = structural.load(sys.argv[1])
plain = choice.Logit("price + promoted").fit(mixed.data, "mle")
assert set(az.summary(mixed.idata).index) == set(mixed.summary().index)
assert len(az.compare({"mixed": mixed.idata, "plain": plain.idata})) == 2
az.plot_trace(mixed.idata)
print(f"The wheel works on Python {sys.version.split()[0]} with ArviZ {az.__version__}.")
