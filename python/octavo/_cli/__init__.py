"""The `octavo` command."""

import argparse
import sys
from collections.abc import Sequence

import octavo
from octavo._cli import bench, demo, generate, info, quantize


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="octavo", description=octavo.__doc__)
    parser.add_argument("--version", action="version", version=f"octavo {octavo.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (info, demo, quantize, generate, bench):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"octavo: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("octavo: out of memory", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
