"""The `structural` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from structural.errors import ConvergenceError, DataError

app = typer.Typer(
    help="Fit a model and run its counterfactuals from a study file.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def init(folder: Annotated[Path, typer.Argument(help="Where to put the starter study.")]) -> None:
    """Write a starter study.toml, with simulated sample data beside it."""
    from structural.studies.starter import write_starter

    with _plain_errors():
        study = write_starter(folder)
    typer.echo(f"Wrote {study}. Run it with: structural run {study}")


@app.command()
def run(
    study: Annotated[Path, typer.Argument(help="The study file (TOML).")],
    out: Annotated[Path, typer.Option(help="The folder for the report, the tables and the saved fit.")] = Path(
        "results"
    ),
) -> None:
    """Read the data, fit the model, run the counterfactuals, and write the report."""
    import matplotlib

    matplotlib.use("agg")
    from structural.studies.cache import use_compilation_cache
    from structural.studies.output import require_writable, write_results
    from structural.studies.study import Study

    use_compilation_cache()
    with _plain_errors():
        plan = Study.read(study)
        require_writable(out, plan.inputs)
        results = plan.run()
        write_results(results, out, plan.inputs)
    for part in (results.fit, *results.answers):
        if part.headline:
            typer.echo(f"{part.name}: {' '.join(part.headline)}")
    for problem in results.problems:
        typer.echo(f"Problem: {problem}", err=True)
    typer.echo(f"Report: {out / 'report.html'}")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (DataError, ConvergenceError, OSError) as error:
        typer.echo(f"{type(error).__name__}: {error}", err=True)
        raise typer.Exit(1) from None
