"""The `tensorblame` command."""

import io
import sys
from importlib import metadata
from typing import Annotated

import typer
from rich.text import Text

from tensorblame.cli.commands import (
    annotate,
    db,
    demo,
    diff,
    import_dump,
    node,
    nodes,
    profile,
    run,
    runs,
    send,
    serve,
    source,
    sources,
    step,
    tensor,
    tensors,
    trees,
    watch,
    why,
)
from tensorblame.cli.output import err, plain
from tensorblame.errors import TensorblameError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_RECORD, _ASK, _INSPECT, _OPERATE = "Record", "Ask", "Inspect", "Operate"
app.command(rich_help_panel=_RECORD, context_settings=run.CONTEXT)(run.run)
app.command(rich_help_panel=_RECORD)(send.send)
app.command(rich_help_panel=_RECORD)(demo.demo)
app.command("import", rich_help_panel=_RECORD)(import_dump.import_dump)
app.command(rich_help_panel=_ASK)(why.why)
app.command(rich_help_panel=_ASK)(watch.watch)
app.command(rich_help_panel=_ASK)(diff.diff)
app.command(rich_help_panel=_ASK)(runs.runs)
app.command(rich_help_panel=_ASK)(sources.sources)
app.command(rich_help_panel=_ASK)(annotate.annotate)
app.command(rich_help_panel=_ASK)(source.source)
app.command(rich_help_panel=_INSPECT)(nodes.nodes)
app.command(rich_help_panel=_INSPECT)(node.node)
app.command(rich_help_panel=_INSPECT)(trees.inputs)
app.command(rich_help_panel=_INSPECT)(trees.outputs)
app.command(rich_help_panel=_INSPECT)(tensors.tensors)
app.command(rich_help_panel=_INSPECT)(tensor.tensor)
app.command(rich_help_panel=_INSPECT)(step.step)
app.command(rich_help_panel=_INSPECT)(profile.profile)
app.command(rich_help_panel=_OPERATE)(serve.serve)
app.add_typer(db.app, name="db", rich_help_panel=_OPERATE)

# tfdbg's short names.
app.command("ls", hidden=True)(sources.sources)
app.command("ps", hidden=True)(annotate.annotate)
app.command("ni", hidden=True)(node.node)
app.command("li", hidden=True)(trees.inputs)
app.command("lo", hidden=True)(trees.outputs)
app.command("lt", hidden=True)(tensors.tensors)
app.command("pt", hidden=True)(tensor.tensor)
app.command("lp", hidden=True)(profile.profile)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("tensorblame"))
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """git blame for tensors: what each source line did, and which line made the NaN."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has every character.
    try:
        app(prog_name="tensorblame")
    except TensorblameError as error:
        err.print(Text.assemble(("error: ", "bold red"), plain(" ".join(str(error).splitlines()))))
        sys.exit(1)
