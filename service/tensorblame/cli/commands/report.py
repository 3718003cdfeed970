import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from tensorblame.cli import options
from tensorblame.cli.output import out, plain
from tensorblame.client.endpoint import Endpoint
from tensorblame.errors import TensorblameError


def report(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Or - for standard output.")
    ] = Path("report.html"),
    run: options.Run = "",
    db: options.Db = None,
    server: options.Server = None,
) -> None:
    """Write `why`, the run's curves and its alerts as one HTML file, for a bug report."""
    from tensorblame.web.pages.report import page
    from tensorblame.web.reader import Reader
    from tensorblame.web.rendering import render
    from tensorblame.web.verdicts import Verdicts
    from tensorblame.web.visit import Visit

    with Reader(Endpoint(db, server)) as reader, contextlib.closing(Verdicts()) as verdicts:
        document = render("report.html", page(Visit(reader, verdicts, {"run": run}))).encode()
    if str(output) == "-":
        sys.stdout.buffer.write(document)
        return
    try:
        output.write_bytes(document)
    except OSError as error:
        raise TensorblameError(f"Cannot write {output}: {error.strerror}.") from None
    out.print(plain(f"Wrote {output}"))
