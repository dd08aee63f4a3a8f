"""The `metalrnn` program. Each module here without an underscore holds one `command`."""

import importlib
import pkgutil
import sys

import click


class _LazyGroup(click.Group):
    """Imports a command only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wraps a long summary, where click would cut it off."""
        commands = {name: self.get_command(ctx, name) for name in self.list_commands(ctx)}
        rows = [(n, c.get_short_help_str(sys.maxsize)) for n, c in commands.items() if c]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="metalrnn")
def main() -> None:
    """Recurrent networks as Metal shaders and CPU kernels. Not yet run on Apple hardware.

    Exit status: 0 fine; 1 a finding; 2 wrong usage, unusable input or no such device.
    """
