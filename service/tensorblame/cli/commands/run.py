import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorblame.capture.script import OPTIONS_VARIABLE
from tensorblame.capture.settings import Settings
from tensorblame.cli import options
from tensorblame.errors import InvalidError, NotFoundError


def _pattern(help: str) -> Any:
    return typer.Option(metavar="RE", help=help)


def run(
    script: Annotated[str, typer.Argument(help="A Python file or, with -m, a module.")],
    args: Annotated[list[str] | None, typer.Argument(help="The script's arguments.")] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the script's name and the time.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module.")] = False,
    tag: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A label.")] = None,
    every: Annotated[int | None, options.number("Trace the ops of every Nth step.")] = None,
    modules: Annotated[str | None, _pattern("Trace only ops in modules that match.")] = None,
    ops: Annotated[str | None, _pattern("Trace only ops whose types match.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Record each op's time.")] = False,
    values: Annotated[str | None, _pattern("Store the elements of tensors that match.")] = None,
    fault_values: Annotated[
        bool, typer.Option("--fault-values", help="Store the inputs of ops that make a NaN or Inf.")
    ] = False,
    stop_on_damage: Annotated[
        bool, typer.Option("--stop-on-damage", help="Stop with the `why` report at damage.")
    ] = False,
    db: options.Db = None,
    server: options.Server = None,
) -> None:
    """Run a script as `python` would, and trace it. It needs no edit."""
    if not module and not Path(script).is_file():
        raise NotFoundError(f"There is no script at {script}.")
    if not all("=" in pair for pair in tag or ()):
        raise InvalidError("--tag takes KEY=VALUE.")
    chosen: dict[str, Any] = {
        "run": run,
        "db": db,
        "server": server,
        "tags": dict(pair.split("=", 1) for pair in tag or ()),
        "every": every,
        "modules": modules,
        "ops": ops,
        "profile": profile,
        "values": values,
        "fault_values": fault_values,
        "stop_on_damage": stop_on_damage,
    }
    Settings(**chosen)  # Refuses a bad option while that can still be said well.
    os.environ[OPTIONS_VARIABLE] = json.dumps({**chosen, "module": module})
    os.execv(
        sys.executable,
        [sys.executable, "-P", "-m", "tensorblame.capture.script", script, *(args or ())],
    )
