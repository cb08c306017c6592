"""The saved file: a zip archive of `manifest.json` and NumPy arrays."""

import json
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import structural
from structural.errors import DataError
from structural.numerics.memory import require_memory
from structural.results.result import Result
from structural.results.table import Table
from structural.storage.codec import Decoder, Encoder

FORMAT, VERSION = "structural", 1
_MANIFEST = "manifest.json"
# A damaged offset is an OSError, and a damaged flag reads as encryption, which is a RuntimeError.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, EOFError, OSError, RuntimeError)


def save(result: Result | Table, path: str | os.PathLike[str]) -> None:
    """Save a fit, or any result of one. If saving fails, a file already at `path` stays whole.

    A fit is saved with the columns of its data that it uses, so that it can run counterfactuals once loaded.
    """
    if not isinstance(result, Result | Table):
        raise DataError(f"save(result, path) takes a fit or a result of one, not {type(result).__name__}.")
    path = Path(path).resolve()
    if not path.parent.is_dir() or path.is_dir():
        raise DataError(f"Cannot save to {str(path)!r}: give a file name in a folder that exists.")
    encoder = Encoder()
    content = encoder.encode(result)
    manifest = {"format": FORMAT, "version": VERSION, "written_by": structural.__version__, "content": content}
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        staged = Path(folder) / path.name
        with staged.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, json.dumps(manifest))
                for index, array in enumerate(encoder.arrays):
                    with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)


def load(path: str | os.PathLike[str], *, model: Any = None) -> Any:
    """Open what `save` wrote. Nothing in the file is executed.

    Args:
        path: The file.
        model: For a fit that holds a function of yours, which is never saved: that function, or the model built on it.
    """
    name, writer = repr(str(path)), structural.__version__
    if not Path(path).is_file():
        raise DataError(f"There is no file {name}. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(sum(member.file_size for member in archive.infolist()) / 4, name, "Use a larger machine.")
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError("another program's archive")
            writer = manifest["written_by"]
            if manifest["version"] > VERSION:
                raise DataError(
                    f"{name} was saved by structural {writer} in format {manifest['version']}; "
                    f"this release reads up to format {VERSION}. Upgrade structural."
                )

            def read_array(index: int) -> np.ndarray:
                with archive.open(f"{index}.npy") as member:
                    return np.lib.format.read_array(member, allow_pickle=False)

            result = Decoder(read_array).decode(manifest["content"])
    except DataError:
        raise
    except PermissionError:
        raise
    except _UNREADABLE as error:
        other = f" If structural {writer} saved it, open it with that release." * (writer != structural.__version__)
        raise DataError(f"{name} is damaged, or was not written by structural.save ({error}).{other}") from error
    if model is None:
        return result
    if not hasattr(result, "with_model"):
        raise DataError(f"{name} holds a built-in model, which needs no model=.")
    return result.with_model(model)
