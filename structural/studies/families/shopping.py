"""What a study of shopping may name."""

from structural.studies.family import Family

FAMILY = Family(models=())
