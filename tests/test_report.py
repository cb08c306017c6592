"""What the report and the plots show of awkward results."""

import numpy as np
import pandas as pd

from structural.results.checks import PredictiveCheck
from structural.results.estimate import Estimate
from structural.results.result import Finding
from structural.results.table import Table
from structural.studies.report import render_report
from structural.studies.results import Results


def estimate(**fields):
    return Estimate(description="Effect", names=["w"], values=[1.0], covariance=[1.0], **fields)


def report(**answers):
    return render_report(Results("Study", 0.95, estimate(), answers, {}, [], []))


def test_a_long_table_keeps_its_totals_and_rounds_only_fractions():
    labels = [1 / 3, 20240131.0, *range(200), "total"]
    page = report(rows=pd.DataFrame({"change": 1.0}, pd.Index(labels, dtype=object)))
    assert all(words in page for words in (">0.333333<", ">20240131.0<", ">total<", "all 203 rows"))
    assert ">100<" not in page


def test_answers_with_the_same_problem_state_it_once():
    shared, other = (estimate(findings=(Finding(words, True),)) for words in ("Costs are negative.", "No solution."))
    answers = report(first=shared, second=shared, third=other).split("<h2>")[0]
    assert [answers.count(words) for words in ("Costs are negative.", "apply here too", "No solution.")] == [1, 1, 1]


def test_elasticities_with_an_outside_good_are_a_matrix_and_rows_of_cases_are_averaged():
    def plot(rows, columns):
        values = pd.DataFrame(1.0, rows, columns)
        return Table.of("elasticity", values, lambda: np.ones((5, *values.shape))).plot().axes[0]

    assert plot(["a", "b", "none"], ["a", "b"]).images
    assert not plot(range(10), range(3)).images
    assert not plot([0], ["a", "b"]).images


def test_a_predictive_check_shows_a_miss_in_a_small_statistic_beside_a_large_one():
    simulated = np.random.default_rng(0).normal([0.1, 5000, 3], [0.001, 100, 0], (400, 3))
    check = PredictiveCheck("posterior", ("share", "price", "constant"), np.array([0.11, 5000, 3]), simulated)
    share, price, constant = check.plot().axes[0].lines[-1].get_xdata()
    assert share > 4 and abs(price) < 0.2 and constant == 0
