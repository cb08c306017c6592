"""`python -m structural`."""

from structural.studies.cli import app

app(prog_name="structural")
