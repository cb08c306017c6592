"""The errors and the warning that the package raises, and the phrases their messages share."""

import difflib
import sys
import warnings
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import Any


class DataError(ValueError):
    """The input cannot be used. The message names the cause and the remedy."""


class ConvergenceError(RuntimeError):
    """A solver found no answer. The message names the cause and the remedy."""


class StructuralWarning(UserWarning):
    """An answer was returned, but something limits how far it can be trusted."""


def warn(message: str) -> None:
    """Raise a `StructuralWarning` that points at the user's line of code."""
    package = str(Path(__file__).parent)
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StructuralWarning, stacklevel=level)


def show(value: Any) -> str:
    """A label as the user would type it: `'dannon'` or `3`, never `np.int64(3)`."""
    if isinstance(value, tuple):
        return f"({', '.join(map(show, value))})"
    return repr(str(value)) if isinstance(value, str) else str(value)


def listing(values: Collection[Any], limit: int = 5) -> str:
    """The first few values, with an ellipsis if there are more."""
    return ", ".join(map(show, islice(values, limit))) + (", ..." if len(values) > limit else "")


def suggestion(wanted: Any, known: Iterable[Any]) -> str:
    """A sentence that offers the nearest known name, and lists the others."""
    known = list(known)
    close = difflib.get_close_matches(str(wanted), [str(name) for name in known], n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}The choices are {listing(known, 20)}." if known else "There are none."


def require_one_of(argument: str, value: Any, allowed: Collection[Any]) -> None:
    if not any(value == option for option in allowed):
        raise DataError(f"{argument}={value!r} is not known. {suggestion(value, allowed)}")


def require_count(argument: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise DataError(f"{argument}= must be a whole number of at least {minimum}, not {value!r}.")
