"""Default intervals after maximum likelihood, when clusters are few."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import structural


def level(data):
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal())), obs=data["y"])


def fitted(y, clusters):
    with pytest.warns(structural.StructuralWarning, match="Student's t"):
        fit = structural.fit(level, {"y": y}, "mle", cluster=np.arange(120) % clusters, draws=10)
    return fit.summary().loc["level"]


@pytest.mark.parametrize("clusters", [4, 12])
def test_a_mean_gets_the_exact_t_interval_of_its_clusters_means(clusters):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(120 // clusters, clusters)) + rng.normal(size=clusters)
    exact = stats.ttest_1samp(y.mean(axis=0), 0).confidence_interval()
    np.testing.assert_allclose(fitted(y.ravel(), clusters)[["lower", "upper"]], exact, rtol=1e-5)


def test_clusters_that_happen_to_agree_leave_the_hessians_error():
    assert fitted(np.repeat([-1.0, 1.0], 60), 3)["std_error"] == pytest.approx(120**-0.5)
