"""What a study of auctions may name."""

from structural.studies.family import Family

FAMILY = Family(models=())
