"""From files and data frames to checked arrays."""

from structural.tables.files import read_table

__all__ = ["read_table"]
