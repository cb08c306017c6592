"""Fits across the processes that `jax.distributed.initialize` has joined, and checkpoints of long ones."""

from structural.distributed.calls import alone

__all__ = ["alone"]
