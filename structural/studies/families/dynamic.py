"""What a study of dynamic may name."""

from structural.studies.family import Family

FAMILY = Family(models=())
