import os
import pty
import re
import signal
import subprocess
import sys
import termios

import pytest

from tests.cli.stripes import write_stripes
from zyxc.cli.train.dashboard import sparkline

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


@pytest.fixture
def on_terminal(tmp_path):
    write_stripes(tmp_path, "train", 200)

    def on_terminal(epochs, columns=80, until=None, **environment):
        """The exit status and all that was drawn. Interrupts once `until` holds for that."""
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, columns))
        options = f"--tui --device reference --batch-size 8 --learning-rate 0.02 --epochs {epochs}"
        inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        process = subprocess.Popen(
            [sys.executable, "-m", "zyxc", "train", "--data", tmp_path, *options.split()],
            env=inherited | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"} | environment,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(theirs)
        drawn = b""
        while chunk := read(ours):
            drawn += chunk
            if until and until(drawn.decode(errors="ignore")):
                process.send_signal(signal.SIGINT)
                until = None
        os.close(ours)
        return process.wait(), drawn.decode()

    return on_terminal


def read(terminal):
    try:
        return os.read(terminal, 1 << 16)
    except OSError:  # Linux's way to say that the other side has closed.
        return b""


def last_frame(drawn):
    lines = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", drawn).splitlines()
    top = max(at for at, line in enumerate(lines) if "mlp on reference" in line)
    return lines[top : top + 9]


def test_the_curves_show_the_network_learning(on_terminal):
    status, drawn = on_terminal(3)
    frame = "\n".join(last_frame(drawn))
    assert status == 0
    assert re.search(r"loss +[▇█][▁-█]+▁ +0\.\d{4}", frame)
    assert re.search(r"accuracy +[▁-▅][▁-█]+█ +\d+\.\d%", frame)
    assert re.search(r"progress .* 100%", frame)
    assert "3 of 3, step 60 of 60, held-out accuracy 100.0%" in frame
    assert re.search(r"speed +[\d,]+ images/s", frame)
    assert re.search(r"memory +plan .*B, process \d+.* MiB", frame)
    assert {len(line) for line in last_frame(drawn)} == {80}


def test_it_redraws_as_it_goes_and_an_interrupt_restores_the_cursor(on_terminal):
    def has_moved(drawn):
        return len(set(re.findall(r"step ([\d,]+) of", drawn))) >= 3

    status, drawn = on_terminal(10**6, until=has_moved)
    assert status == 130
    assert "Traceback" not in drawn
    assert drawn.rindex(SHOW_CURSOR) > drawn.rindex(HIDE_CURSOR)


def test_a_narrow_ascii_terminal_gets_a_frame_that_fits(on_terminal):
    status, drawn = on_terminal(1, columns=40, PYTHONIOENCODING="ascii")
    assert status == 0
    assert {len(line) for line in last_frame(drawn)} == {40}
    assert "\\u" not in drawn


def test_a_dumb_terminal_gets_lines(on_terminal):
    status, drawn = on_terminal(2, TERM="dumb")
    assert status == 0
    assert len(re.findall(r"Epoch .* images/s", drawn)) == 2
    assert "\x1b" not in drawn


@pytest.mark.parametrize(
    ("values", "bars"), [([], ""), ([2, 2], "▁▁"), ([1, float("nan"), 0, float("inf")], "█!▁!")]
)
def test_a_sparkline_takes_any_values(values, bars):
    assert sparkline(values, 10) == bars
