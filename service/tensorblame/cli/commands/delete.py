import sys
from typing import Annotated

import typer

from tensorblame.cli import options
from tensorblame.cli.output import notes, out, plain
from tensorblame.client.analyzer import Client, connect
from tensorblame.errors import InvalidError, NotFoundError
from tensorblame.text import plural, printable
from tensorblame.v1.analyzer_pb2 import RUN_STATUS_RUNNING


def delete(
    run: Annotated[str, typer.Option(metavar="NAME", help="The run to delete.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    db: options.Db = None,
    server: options.Server = None,
) -> None:
    """Remove a run for good, with the source text that only it used."""
    if not (yes or sys.stdin.isatty()):
        raise InvalidError("There is no terminal to ask on. Give --yes to delete the run.")
    with connect(server, db=db) as client:
        if not yes:
            _confirm(client, run)
        reply = client.delete(run)
    texts = plural(reply.source_texts, "source text")
    out.print(plain(f"Deleted run {reply.run}, and {texts} that only it used."))


def _confirm(client: Client, name: str) -> None:
    if not (run := next((run for run in client.runs().runs if run.name == name), None)):
        raise NotFoundError(f"No run is named {name!r}. `tensorblame runs` lists them.")
    if run.status == RUN_STATUS_RUNNING:
        notes(["The run has not finished. A writer that goes on starts a new run of this name."])
    question = f"Delete run {printable(name)} and its {plural(run.traces, 'trace')} for good?"
    typer.confirm(question, abort=True, err=True)
