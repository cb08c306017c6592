"""Published files that are fetched once and checked at every use."""

import os
from pathlib import Path

from structural.errors import DataError


def download(url: str, sha256: str, cache: str | os.PathLike[str] | None, offline: str) -> Path:
    """The file at `url`, kept in `cache` or the user's cache folder. `offline` says how to do without a network."""
    try:
        import pooch
    except ImportError:
        raise DataError(f"Downloading needs the 'data' extra, or: pip install pooch. {offline}") from None
    folder = pooch.os_cache("structural") if cache is None else Path(cache)
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", url.rpartition("/")[2], folder))
    except ValueError as error:
        raise DataError(f"The file at {url} does not match its checksum, and was discarded. {offline}") from error
    except OSError as error:
        raise DataError(f"{url} could not be downloaded to {str(folder)!r} ({error}). {offline}") from error
