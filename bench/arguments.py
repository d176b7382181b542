"""What the benchmarks' command lines share."""

import argparse
from pathlib import Path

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


def _checkout(text):
    if not Path(text, "zyxc", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"there is no zyxc package in {text}")
    return str(Path(text).resolve())


def add_release(parser):
    also = "also race the checkout of zyxc in this folder"
    parser.add_argument("--release", type=_checkout, metavar="PATH", help=also)


def add_turns(parser, seconds):
    """`--rounds`, and `--turn` with that default."""
    add = parser.add_argument
    add("--rounds", type=count, default=7, help="turns for each contender (default: 7)")
    length = f"of each turn (default: {seconds:g})"
    add("--turn", type=settings.seconds, default=seconds, metavar="SECONDS", help=length)
