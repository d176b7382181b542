"""What the benchmarks' command lines share."""

import argparse

from zyxc import settings


def parser_for(command, description):
    return argparse.ArgumentParser(
        prog=f"python {command}",
        description=description,
        formatter_class=argparse.RawTextHelpFormatter,
    )


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def add_turns(parser, seconds):
    """`--rounds`, and `--turn` with that default."""
    add = parser.add_argument
    add("--rounds", type=count, default=7, help="turns for each contender (default: 7)")
    length = f"of each turn (default: {seconds:g})"
    add("--turn", type=settings.seconds, default=seconds, metavar="SECONDS", help=length)
