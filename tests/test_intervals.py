"""Quantiles of draws against NumPy's."""

import numpy as np
import pytest

from structural.results.intervals import quantiles


@pytest.mark.parametrize("shape", [(1,), (7,), (40, 3, 2), (50, 6000)])
@pytest.mark.parametrize("probabilities", [0.5, (0.0, 0.025, 0.975, 1.0)])
def test_quantiles_are_numpys(shape, probabilities):
    draws = np.random.default_rng(0).standard_normal(shape)
    found, expected = quantiles(draws, probabilities), np.quantile(draws, probabilities, axis=0)
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-14)


def test_undefined_draws_are_passed_over_unless_they_are_most():
    draws = np.random.default_rng(0).standard_normal((10, 11))
    draws[np.arange(10)[:, None] < np.arange(11)] = np.nan
    found = quantiles(draws, (0.1, 0.9))
    np.testing.assert_allclose(found[:, :6], np.nanquantile(draws[:, :6], (0.1, 0.9), axis=0), rtol=0, atol=1e-14)
    assert np.isnan(found[:, 6:]).all()


def test_an_unbounded_tail_stays_unbounded():
    assert quantiles(np.array([1.0, 2.0, np.inf, np.inf]), (0.0, 0.5, 0.9)).tolist() == [1.0, np.inf, np.inf]
