"""Calls that all the processes make together, and how the engines share work within one.

The processes hold either the same data, and deal out chains, draws and trees; or different parts of the data, and add
up what each finds in its own. Outside such a call, and in its worker threads, every function here is local.
"""

import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from structural.distributed.fingerprints import fingerprint, named_arguments
from structural.distributed.messages import Channel, process_count, process_index
from structural.distributed.packing import leaves_of, rebuilt
from structural.errors import DataError, listing

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

OWN_WORK = "To have each process fit its own, call it inside structural.distributed.alone()."


@dataclass
class _Call:
    channel: Channel
    has_parts: bool = False
    shares_draws: bool = True


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_alone: ContextVar[bool] = ContextVar("alone", default=False)
_running = threading.Lock()


@contextmanager
def alone() -> Iterator[None]:
    """Within this block the process works by itself: its data are taken as whole, and it waits for no other."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def collective(
    *, parts: Collection[str] = (), unchecked: Collection[str] = ()
) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value]]:
    """Under `jax.distributed`, have every process make this call together, and fail together.

    Args:
        parts: The arguments that may hold one part of the data each, the data first. All others must be the same.
        unchecked: Arguments that are not compared, such as a fit, which may have been rounded differently.
    """

    def decorate(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        is_method = function.__qualname__.endswith(".fit")

        @functools.wraps(function)
        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
            is_worker = threading.current_thread().name.startswith("structural")
            if process_count() == 1 or _alone.get() or _call.get() is not None or is_worker:
                return function(*args, **kwargs)
            with _together() as call:
                named = named_arguments(function, args, kwargs)
                prints = {name: fingerprint(value) for name, value in named.items() if name not in unchecked}
                title = f"{type(args[0]).__name__}.fit()" if is_method else f"{function.__name__}()"
                call.has_parts = _are_parts(call.channel.exchange(prints, title), list(parts), title)
                result = function(*args, **kwargs)
                call.channel.exchange(None, f"the end of {title}")
            return result

        wrapper.is_collective = True  # type: ignore[attr-defined]
        return wrapper

    return decorate


@contextmanager
def _together() -> Iterator[_Call]:
    if not _running.acquire(blocking=False):
        raise DataError(f"The processes make one call at a time, and another thread is in one. {OWN_WORK}")
    try:
        token = _call.set(call := _Call(Channel()))
        try:
            yield call
        except BaseException as error:
            call.channel.report(error)
            raise
        finally:
            _call.reset(token)
    finally:
        _running.release()


def _are_parts(prints: list[dict[str, str]], parts: list[str], title: str) -> bool:
    differing = [name for name in sorted(set().union(*prints)) if len({own.get(name) for own in prints}) > 1]
    has_parts = bool(parts) and parts[0] in differing
    if unequal := [name for name in differing if not (has_parts and name in parts)]:
        limit = "Only the data may differ." if parts else "It cannot combine parts, so give each the whole data."
        raise DataError(f"The processes gave {title} different values of {listing(unequal)}. {limit} {OWN_WORK}")
    if has_parts and len({own[parts[0]] for own in prints}) < len(prints):
        raise DataError("Some processes hold the same part of the data. Give each its own, or all of them the whole.")
    return has_parts


def _current() -> _Call | None:
    return None if _alone.get() else _call.get()


def is_shared() -> bool:
    """Whether other processes are making this call too."""
    return _current() is not None


def in_parts() -> bool:
    """Whether this process holds only a part of the data."""
    return (call := _current()) is not None and call.has_parts


def is_first() -> bool:
    """Whether this process does what only one must do."""
    return _current() is None or process_index() == 0


def from_each(value: Any, purpose: str) -> list[Any]:
    """Every process's `value`, which is anything that `pack` takes."""
    return [value] if (call := _current()) is None else call.channel.exchange(value, purpose)


def from_first(tree: Value) -> Value:
    """The first process's value of a pytree that all have computed, perhaps with other rounding."""
    if _current() is None:
        return tree
    return rebuilt(tree, from_each(leaves_of(tree) if is_first() else None, "a shared value")[0])


def require_same(value: Any, what: str, remedy: str) -> None:
    if _current() is not None and len(set(from_each(fingerprint(value), f"a check of {what}"))) > 1:
        raise DataError(f"The processes disagree about {what}. {remedy}")


def of_parts(value: Any) -> list[Any]:
    """`value` from each part of the data."""
    return from_each(value, "a list over the parts") if in_parts() else [value]


def total(tree: Value) -> Value:
    """The sum over the parts of the data, added in one order, so that every process has the same bits."""
    if not in_parts():
        return tree
    leaves = leaves_of(tree)
    found = from_each(leaves, f"a sum of shape {[np.shape(leaf) for leaf in leaves]}")
    with np.errstate(invalid="ignore", over="ignore"):
        return rebuilt(tree, [np.sum(terms, axis=0) for terms in zip(*found, strict=True)])


def spread(work: Callable[[Sequence[Any]], list[Any]], items: Sequence[Any]) -> list[Any]:
    """`work(items)`, a result for each, with the items dealt out to processes that hold the same data."""
    if _current() is None or in_parts():
        return work(items)
    count = process_count()
    own = items[process_index() :: count]
    found = from_each(work(own) if own else [], f"{len(items)} shared tasks")
    return [found[at % count][at // count] for at in range(len(items))]


def spread_rows(work: Callable[[Any], Value], rows: Any, shared: Any) -> Value:
    """`work(rows)`, a pytree with a row for each, with the rows cut between the processes.

    If their inputs differ at all, as rounding on other hardware makes them, each does the rest of the call by itself.
    """
    call, size, count = _current(), len(jax.tree.leaves(rows)[0]), process_count()
    if call is None or call.has_parts or not call.shares_draws:
        return work(rows)
    call.shares_draws = len(set(from_each(fingerprint(leaves_of((rows, shared))), "a set of draws"))) == 1
    if not call.shares_draws or size < count:
        return work(rows)
    own = np.array_split(np.arange(size), count)[process_index()]
    result = work(jax.tree.map(lambda leaf: np.asarray(leaf)[own], rows))
    found = from_each(leaves_of(result), f"{size} shared draws")
    return rebuilt(result, [np.concatenate(pieces) for pieces in zip(*found, strict=True)])
