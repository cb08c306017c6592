"""An auction in a study file."""

import pytest

from structural.studies.study import Study


def test_a_study_gives_the_best_reserve(tmp_path):
    (tmp_path / "study.toml").write_text(
        """
        data = { dataset = { type = "simulate_bids", auctions = 3000 }, auction = "auction", bid = "bid" }
        model = { type = "FirstPrice" }
        fit = { method = "gpv", draws = 25 }
        reserve_curve = [{ name = "Curve", draws = 50 }]
        """
    )
    best = Study.read(tmp_path / "study.toml").run().answers[0].result.best()
    assert best.loc["revenue", "estimate"] == pytest.approx(0.53125, rel=0.015)
