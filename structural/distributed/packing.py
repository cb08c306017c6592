"""Values as bytes, for messages and checkpoints. Nothing is pickled, so nothing that is read can run."""

import io
import json
from typing import Any

import jax
import numpy as np
import pandas as pd


def pack(value: Any) -> bytes:
    """Nests of lists, dictionaries, scalars, arrays and DataFrames. Tuples come back as lists."""
    body = io.BytesIO()

    def set_aside(leaf: Any) -> dict[str, Any]:
        begin = body.tell()
        if isinstance(leaf, pd.DataFrame):
            table = io.BytesIO()
            leaf.to_feather(table)
            body.write(table.getbuffer())
        else:
            np.save(body, np.asarray(leaf), allow_pickle=False)
        return {"__frame__" if isinstance(leaf, pd.DataFrame) else "__array__": [begin, body.tell()]}

    return json.dumps(value, default=set_aside).encode() + b"\n" + body.getvalue()


def unpack(packed: bytes) -> Any:
    end = packed.index(b"\n")
    body = memoryview(packed)[end + 1 :]

    def fetch(node: dict[str, Any]) -> Any:
        if "__array__" in node:
            return np.load(io.BytesIO(body[slice(*node["__array__"])]), allow_pickle=False)
        return pd.read_feather(io.BytesIO(body[slice(*node["__frame__"])])) if "__frame__" in node else node

    return json.loads(packed[:end], object_hook=fetch)


def leaves_of(tree: Any) -> list[Any]:
    """What `pack` needs of any pytree. `rebuilt` undoes it."""
    return [
        np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf) if isinstance(leaf, jax.Array) else leaf
        for leaf in jax.tree.leaves(tree)
    ]


def rebuilt(like: Any, leaves: list[Any]) -> Any:
    models, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(
        structure,
        (
            jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(model)) if _is_key(model) else leaf
            for model, leaf in zip(models, leaves, strict=True)
        ),
    )


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
