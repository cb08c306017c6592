"""The time that a depth-3 policy search is expected to take, which decides whether it is refused, beside the real one.

python benchmarks/forests_search_time.py
"""

import time

from forests_speed import policy_scores

from structural.policy import PolicyTree, trees


def main() -> None:
    expect, expected = PolicyTree._expected_seconds, []

    def recorded(model: PolicyTree, rows: trees.Subset) -> float:
        expected.append(expect(model, rows))
        return expected[-1]

    PolicyTree._expected_seconds = recorded
    for rows, features in [(1500, 8), (20_000, 3)]:
        data, began = policy_scores(rows, features), time.perf_counter()
        PolicyTree(3).fit(*data, progress=False)
        print(f"{rows:,} x {features}: expected {expected[-1]:.1f} s, took {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
