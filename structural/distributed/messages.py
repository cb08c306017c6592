"""Every process posts a message and reads everyone's, or learns why it never will.

A collective of XLA's cannot be interrupted, and waits for a process that has failed or is doing something else. So
processes meet in the key-value store of JAX's coordinator, and only then move what is large as one sharded array.
"""

import atexit
import contextlib
import itertools
from typing import Any

import jax
import numpy as np

# JAX has no public name for its coordinator's store, nor a way to count the processes without starting a backend.
from jax._src.distributed import global_state

from structural.distributed.packing import pack, unpack
from structural.errors import ConvergenceError, DataError

_INLINE_BYTES, _PIECE_BYTES = 2**18, 2**26
_MESSAGES_PER_FOLDER = 32
_PATIENCE_MS = 500
_ERRORS = {error.__name__: error for error in (DataError, ConvergenceError)}
_IN_STEP = "Make the same calls in every process, or put one process's own work inside structural.distributed.alone()."
_calls = itertools.count()


def process_count() -> int:
    return 1 if global_state.client is None else global_state.num_processes


def process_index() -> int:
    return 0 if global_state.client is None else global_state.process_id


class Channel:
    """The messages of one call. Each call has keys of its own, so that the next can follow one that failed."""

    def __init__(self) -> None:
        self._store: Any = global_state.client
        self._call, self._step, self._all_know = next(_calls), 0, False
        # Starting a backend waits for the other processes to start theirs, which must not happen while they wait here.
        jax.local_devices()

    def exchange(self, value: Any, purpose: str) -> list[Any]:
        """Every process's `value`, in their order."""
        packed = pack(value)
        self._post({"purpose": purpose, "size": len(packed)}, packed if len(packed) <= _INLINE_BYTES else b"")
        heads, bodies = zip(*map(self._read, range(process_count())), strict=True)
        self._advance()
        self._all_know = True
        for process, head in enumerate(heads):
            if "error" in head:
                raise _ERRORS.get(head["error"], RuntimeError)(f"Process {process} failed with {head['message']}")
        for process, head in enumerate(heads):
            if head["purpose"] != heads[0]["purpose"]:
                raise DataError(
                    f"The processes are out of step: process 0 is at {heads[0]['purpose']}, and process {process} "
                    f"at {head['purpose']}. {_IN_STEP}"
                )
        self._all_know = False
        if max(sizes := [head["size"] for head in heads]) > _INLINE_BYTES:
            bodies = _gathered(packed, sizes)
        return [unpack(body) for body in bodies]

    def report(self, error: BaseException) -> None:
        """Leave `error` where the others will look for this process's next message."""
        if not self._all_know:
            name = type(error).__name__
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._post({"error": name, "message": f"{name}: {error}"}, b"")

    def _folder(self, step: int) -> str:
        return f"structural/{self._call}/{step // _MESSAGES_PER_FOLDER}"

    def _post(self, head: dict[str, Any], body: bytes) -> None:
        self._store.key_value_set_bytes(f"{self._folder(self._step)}/{self._step}/{process_index()}", pack(head) + body)

    def _read(self, process: int) -> tuple[dict[str, Any], bytes]:
        key, has_left = f"{self._folder(self._step)}/{self._step}/{process}", False
        while True:
            try:
                message = self._store.blocking_key_value_get_bytes(key, _PATIENCE_MS)
                return unpack(message), message[message.index(b"\n") + 1 :]
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise RuntimeError(f"The other processes cannot be reached: {error}") from None
            # One more look follows the news, since the process may have posted just before it left.
            if has_left:
                raise RuntimeError(f"Process {process} has ended without making this call. {_IN_STEP}")
            has_left = any(gone == str(process) for _, gone in self._store.key_value_dir_get("structural/left"))

    def _advance(self) -> None:
        """Everyone has posted at this step, and so has read all earlier ones, which the coordinator can forget."""
        if process_index() == 0 and self._step % _MESSAGES_PER_FOLDER == 0:
            self._store.key_value_delete(self._folder(self._step - 1) if self._step else f"structural/{self._call - 1}")
        self._step += 1


def _gathered(packed: bytes, sizes: list[int]) -> tuple[bytes, ...]:
    """In pieces whose length is a power of two, so that few programs are compiled."""
    from jax.experimental.multihost_utils import process_allgather

    length = min(_PIECE_BYTES, 1 << (max(sizes) - 1).bit_length())
    pieces = [
        process_allgather(np.frombuffer(packed[begin : begin + length].ljust(length, b"\0"), np.uint8))
        for begin in range(0, max(sizes), length)
    ]
    return tuple(b"".join(piece[process].data for piece in pieces)[:size] for process, size in enumerate(sizes))


@atexit.register
def _say_goodbye() -> None:
    """Runs before JAX's own shutdown, which would wait minutes for processes that are waiting for this one."""
    if process_count() > 1:
        with contextlib.suppress(RuntimeError):
            global_state.client.key_value_set(f"structural/left/{process_index()}", str(process_index()))  # type: ignore[union-attr]
            jax.local_devices()
