"""What a study of markets may name."""

from structural.studies.family import Family

FAMILY = Family(models=())
