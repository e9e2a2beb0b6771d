"""The `streamsvm` command.

Each name in `COMMAND_NAMES` is a module of this package with a click `command`. These modules import River
and Numba inside their functions, so that `--help` is fast.
"""

import atexit
import gc
import importlib
from typing import Any

import click

from streamsvm.cli.output import escape_control_characters
from streamsvm.errors import UNEXPECTED_ERROR_NOTE

COMMAND_NAMES = (
    "run",
    "fit",
    "predict",
    "forecast",
    "compare",
    "consume",
    "inspect",
    "export",
    "compile",
)


class UserError(click.ClickException):
    """An error in the arguments or the input, which is printed as one line without a traceback."""

    exit_code = 2


class _LazyCommandGroup(click.Group):
    """A group that imports each subcommand on demand, and converts input errors to `UserError`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_NAMES:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently on a broken pipe, as after `| head`.
        except (click.UsageError, ValueError, TypeError, OSError, ModuleNotFoundError) as error:
            if UNEXPECTED_ERROR_NOTE in getattr(error, "__notes__", ()):
                raise  # A bug needs its traceback.
            raise UserError(escape_control_characters(" ".join(_format_error(error).splitlines()))) from error


def _format_error(error: Exception) -> str:
    """Return the message to print for `error`."""
    if isinstance(error, click.UsageError):
        return error.format_message()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


@click.group(
    cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="streamsvm")
def main() -> None:
    """Exact online support vector machines."""
    # After compilation, the garbage collection at exit would spend a second on Numba's objects.
    atexit.register(gc.freeze)
