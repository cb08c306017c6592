"""Which classes a saved file may hold.

Loading builds only the dataclasses marked here. Their package, name and field names are the file format: changing
one, or adding a field without a default, needs a new format version and a migration.
"""

from types import MappingProxyType
from typing import TypeVar

Class = TypeVar("Class", bound=type)

CLASSES: dict[str, type] = {}
# As a field's metadata: the field holds a user's function, so it is saved as None and comes back through `model=`.
NOT_STORED = MappingProxyType({"stored": False})


def stored_name(cls: type) -> str:
    """Such as `choice.ChoiceFit`. The module is left out, so that a class can move within its package."""
    return f"{cls.__module__.removeprefix('structural.').partition('.')[0]}.{cls.__name__}"


def storable(cls: Class) -> Class:
    """Let `structural.save` write this dataclass, and `structural.load` build it again from its fields."""
    CLASSES[stored_name(cls)] = cls
    return cls
