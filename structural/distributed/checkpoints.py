"""Save a long fit as it goes, and take it up again where it stopped.

A resumed fit runs from its beginning, and each long loop in it, a `Stage`, picks up its own saved state. States hold
their random generators, so the result does not depend on when, or whether, they were saved.
"""

import functools
import hashlib
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

from structural.distributed.calls import from_each, from_first, in_parts, is_first, is_shared, of_parts, require_same
from structural.distributed.fingerprints import fingerprint, named_arguments
from structural.distributed.messages import process_index
from structural.distributed.packing import leaves_of, pack, rebuilt, unpack
from structural.errors import DataError, listing

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

SECONDS_BETWEEN_SAVES = 30.0
_LARGEST_SHARE_OF_TIME = 0.05
_HEADER = b"structural checkpoint 1\n"
_OTHER_MODEL = "belongs to a model that computes something else"
_AFRESH = "Delete it to start afresh, or give checkpoint= another path."


class _File:
    """The first process reads and writes it, so the others need not share its file system."""

    def __init__(self, path: Path, identity: dict[str, str]) -> None:
        self.path, self._identity = path, identity
        self.stages: list[Any] = from_each(self._read() if is_first() else None, "a checkpoint")[0]
        self.begun, self._due = 0, time.monotonic() + SECONDS_BETWEEN_SAVES
        if not self.stages:
            # A path that cannot be written should fail now, not after the first stretch of work.
            self.write()

    @property
    def is_due(self) -> bool:
        return is_first() and time.monotonic() >= self._due

    def write(self) -> None:
        if not is_first():
            return
        began, staged = time.monotonic(), self.path.with_name(f".{self.path.name}.{os.getpid()}.saving")
        content = pack({"identity": self._identity, "stages": self.stages})
        try:
            with staged.open("wb") as file:
                file.writelines([_HEADER, hashlib.sha256(content).digest(), content])
                file.flush()
                os.fsync(file.fileno())
            staged.replace(self.path)
        finally:
            staged.unlink(missing_ok=True)
        now = time.monotonic()
        self._due = now + max(SECONDS_BETWEEN_SAVES, (now - began) / _LARGEST_SHARE_OF_TIME)

    def refusal(self, reason: str) -> DataError:
        return DataError(f"The checkpoint {str(self.path)!r} {reason}. {_AFRESH}")

    def _read(self) -> list[Any]:
        if self.path.is_dir() or not self.path.parent.is_dir():
            raise DataError(f"checkpoint={str(self.path)!r} must be a file name in a folder that exists.")
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            if file.read(len(_HEADER)) != _HEADER:
                raise DataError(f"{str(self.path)!r} exists, and is no checkpoint. Give checkpoint= another path.")
            digest, content = file.read(32), file.read()
        if hashlib.sha256(content).digest() != digest:
            raise self.refusal("is damaged")
        saved = unpack(content)
        names = sorted({*saved["identity"], *self._identity})
        # A fit that was refused before it began has left nothing to protect.
        if saved["stages"] and (other := [n for n in names if saved["identity"].get(n) != self._identity.get(n)]):
            raise self.refusal(f"belongs to a fit with another value of {listing(other)}")
        return saved["stages"]


_file: ContextVar[_File | None] = ContextVar("checkpoint", default=None)


def resumable(fit: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Give a `fit` the option `checkpoint`. It goes below `collective`."""

    @functools.wraps(fit)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        path: Any = kwargs.pop("checkpoint", None)
        require_same(path is None, "checkpoint=", "Give it in every process.")
        if path is None:
            return fit(*args, **kwargs)
        named = named_arguments(fit, args, kwargs)
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"checkpoint= is the path of a file, not {path!r}.")
        if named["method"] not in ("mcmc", "svi"):
            raise DataError(f"checkpoint= applies to method='mcmc' and 'svi', not to method={named['method']!r}.")
        identity = {name: fingerprint(of_parts(fingerprint(value))) for name, value in named.items()}
        identity["structural.__version__"] = import_module("structural").__version__
        token = _file.set(_File(Path(path).resolve(), identity))
        try:
            return fit(*args, **kwargs)
        finally:
            _file.reset(token)

    return wrapper


class Stage:
    """One loop's place in the checkpoint, if there is one. Its state is a pytree, with notes that `pack` takes.

    With `by_part`, each part of the data has a state of its own. A `witness` gives rows of numbers that the model
    computes at a state. They are saved with it, and show an edit that acts only where the fit has got to.
    """

    def __init__(
        self,
        name: str,
        witness: Callable[[Any], np.ndarray] | None = None,
        *,
        enabled: bool = True,
        by_part: bool = False,
    ) -> None:
        self._witness = witness or (lambda _: np.zeros((1, 1)))
        self._file, self._by_part, self._saved = _file.get() if enabled else None, by_part and in_parts(), None
        if (file := self._file) is None:
            return
        self._place, file.begun = file.begun, file.begun + 1
        if self._place == len(file.stages):
            file.stages.append([name, None])
        if file.stages[self._place][0] != name:
            raise file.refusal("belongs to a fit that took other steps")
        self._saved = file.stages[self._place][1]

    @property
    def is_resumed(self) -> bool:
        return self._saved is not None

    def resumed(self, state: Value, notes: Any = None) -> tuple[Value, Any]:
        """What was saved last, or else these first values."""
        if self._file is None or self._saved is None:
            return state, notes
        leaves, notes, seen = self._saved[process_index() if self._by_part else 0]
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves_of(state)]
        if len(shapes) != len(leaves) or any(
            own not in ((), np.shape(leaf)) for own, leaf in zip(shapes, leaves, strict=True)
        ):
            raise self._file.refusal("has arrays of other shapes, as when it was made on another kind of device")
        state = rebuilt(state, leaves)
        if (self._by_part or is_first()) and not _agree(seen, self._witness(state)):
            raise self._file.refusal(_OTHER_MODEL)
        return state, notes

    def save(self, state: Any, notes: Any = None, *, now: bool = False) -> None:
        """Write these if it is time to. A loop ends by saving `now`, and must leave them as they are after that."""
        if (file := self._file) is not None and (now or (from_first(file.is_due) if self._by_part else file.is_due)):
            own = [leaves_of(state), notes, self._witness(state)]
            file.stages[self._place][1] = of_parts(own) if self._by_part else [own]
            file.write()


def settled(tree: Value) -> Value:
    """A value on which saved states depend, as the first process computed it when the fit first began."""
    stage = Stage("a settled value")
    if stage.is_resumed:
        return stage.resumed(tree)[0]
    stage.save(tree := from_first(tree), now=True)
    return tree


def require_same_model(signature: Callable[[], np.ndarray]) -> None:
    """Compare rows of numbers that the model computes, which its name does not show, between processes and runs."""
    if (file := _file.get()) is None and not is_shared():
        return
    own = signature()
    if not all(from_each(_agree(own, from_first(own)), "a check of the model")):
        raise DataError("The processes disagree about what the model computes. Pass whatever differs in the data.")
    if file is not None and not _agree(own, settled(own)):
        raise file.refusal(_OTHER_MODEL)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Up to the rounding of another machine."""
    rounding = 1e-12 * np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max(axis=1, keepdims=True)
    return first.shape == second.shape and bool(np.isclose(first, second, 1e-9, rounding, equal_nan=True).all())
