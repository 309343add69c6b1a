"""Find the config of the `accelerate launch` that started this process. It is not passed on."""

from contextlib import suppress
from pathlib import Path

import psutil

from precision_plugin.config import Block, read_block

_WITH_SUBCOMMAND = ("accelerate", "accelerate_cli", "accelerate.commands.accelerate_cli")
_ALONE = ("accelerate-launch", "accelerate.commands.launch")


def launch_block() -> Block | None:
    for process in psutil.Process().parents():
        with suppress(psutil.Error):  # another user's, or gone
            if (arguments := launch_arguments(process.cmdline())) is not None:
                path = config_file(arguments)
                return None if path is None else read_block(Path(process.cwd(), path))
    return None


def launch_arguments(command: list[str]) -> list[str] | None:
    """Return what follows `accelerate launch`, however that was spelt."""
    for index, word in enumerate(command):
        name = Path(word).name.removesuffix(".exe").removesuffix(".py")
        if name in _ALONE:
            return command[index + 1 :]
        if name in _WITH_SUBCOMMAND and command[index + 1 : index + 2] == ["launch"]:
            return command[index + 2 :]
    return None


def config_file(arguments: list[str]) -> str | None:
    """Choose as the launcher does. Its own parser tells its options from the script's."""
    from accelerate.commands.config import default_config_file
    from accelerate.commands.launch import launch_command_parser

    options, _ = launch_command_parser().parse_known_args(arguments)
    usual = default_config_file if Path(default_config_file).is_file() and not options.cpu else None
    chosen: str | None = options.config_file or usual
    return chosen
