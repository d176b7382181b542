"""Running the `zyxc` command in this process."""

import pytest

from zyxc.cli import main


def outcome_of(capsys, *arguments):
    """The exit status, the output and the errors."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capsys.readouterr()
