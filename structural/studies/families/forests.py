"""What a study of forests may name."""

from structural.studies.family import Family

FAMILY = Family(models=())
