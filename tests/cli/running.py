"""Running the `zyxc` command in this process."""

import pytest

from zyxc.cli import main


def outcome_of(capture, *arguments):
    """The exit status, the output and the errors."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capture.readouterr()


def strict_outcome_of(capfd, *arguments):
    """The same, where success with a word on standard error, even a worker's, fails the test."""
    status, output, errors = outcome_of(capfd, *arguments)
    assert status or not errors, errors
    return status, output, errors
