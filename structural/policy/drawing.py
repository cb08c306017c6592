"""A policy tree as text and as a figure."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from structural.policy.questions import Branch
from structural.results import plots
from structural.tables.covariates import Covariates

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = ("#e8eaed", "#c9dcf0", "#f2d0cf", "#d5e8c8", "#f7e3b5", "#e0d3ee")


def lines(rule: Branch | int, covariates: Covariates, leaf_words: Iterator[str], indent: str = "") -> Iterator[str]:
    """`leaf_words` describes the leaves, from the first yes to the last no."""
    if not isinstance(rule, Branch):
        yield indent + next(leaf_words)
        return
    for opening, side in ((f"if {rule.question.words(covariates)}:", rule.yes), ("else:", rule.no)):
        yield indent + opening
        yield from lines(side, covariates, leaf_words, indent + "    ")


def action_words(action: Any) -> str:
    """In a leaf full of figures, a bare number would not read as an action."""
    return action if isinstance(action, str) else f"action {action}"


def tree_figure(
    rule: Branch | int, covariates: Covariates, leaf_words: Sequence[Sequence[str]], title: str
) -> "Figure":
    figure, (panel,) = plots.new_figure(1, 1.3 + 0.9 * _depth(rule), width=min(1.9 * len(leaf_words), 40))
    places = iter(range(len(leaf_words)))

    def draw(node: Branch | int, level: int) -> float:
        """Returns the node's place across the page."""
        if isinstance(node, Branch):
            ends = draw(node.yes, level + 1), draw(node.no, level + 1)
            place, words, colour = sum(ends) / 2, plots.text(node.question.words(covariates)), "white"
            for end, answer in zip(ends, ("yes", "no"), strict=True):
                panel.plot([place, end], [level, level + 1], color=plots.GREY, linewidth=1)
                label: dict[str, Any] = {"fontsize": 8, "ha": "center", "va": "center", "backgroundcolor": "white"}
                panel.text((place + end) / 2, level + 0.45, answer, color=plots.GREY, **label)
        else:
            place = next(places)
            words, colour = "\n".join(map(plots.text, leaf_words[int(place)])), _COLOURS[node % len(_COLOURS)]
        box = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": plots.INK}
        panel.text(place, level, words, ha="center", va="center", fontsize=9, bbox=box)
        return place

    draw(rule, 0)
    panel.set(xlim=(-0.5, len(leaf_words) - 0.5), ylim=(_depth(rule) + 0.5, -0.35))
    panel.set_axis_off()
    panel.set_title(title.replace("$", r"\$"), loc="left", fontsize=10)
    return figure


def _depth(rule: Branch | int) -> int:
    return 1 + max(_depth(rule.yes), _depth(rule.no)) if isinstance(rule, Branch) else 0
