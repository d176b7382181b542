import errno
import fcntl
import os
import signal
import socket

import pytest

from tests import processes
from zyxc import save_weights
from zyxc.files import saving


@pytest.mark.parametrize(
    "failure", [OSError(errno.ENOSPC, "No space left"), OSError("No space left")]
)
def test_a_failed_save_names_the_file_and_the_cause_and_keeps_the_old_one(tmp_path, failure):
    (path := tmp_path / "out.npy").write_text("old")
    with pytest.raises(OSError) as raised, saving(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert "out.npy" in str(raised.value) and "No space left" in str(raised.value)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


# It stops with the new file written, and a temporary file beside it, as libraries make them.
STALLED_SAVE = """
    import os, time
    import zyxc

    def stall(descriptor):
        open(os.readlink(f"/proc/self/fd/{descriptor}") + ".tmp", "w").close()
        print(flush=True)
        time.sleep(300)

    os.fsync = stall
    zyxc.save_weights(os.environ["SAVED"], {"w": 1.0})
"""


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(("ending", "name"), [(signal.SIGTERM, "w"), (signal.SIGKILL, "next")])
def test_the_next_save_removes_what_a_killed_one_left_but_spares_a_live_one(tmp_path, ending, name):
    with processes.start(STALLED_SAVE, SAVED=str(tmp_path / "w")) as saver:
        try:
            saver.stdout.readline()
            (work,) = tmp_path.iterdir()
            before = names_in(work)
            save_weights(tmp_path / name, {"w": 2.0})
            assert names_in(work) == before
        finally:
            saver.send_signal(ending)
    save_weights(tmp_path / name, {"w": 3.0})
    assert names_in(tmp_path) == [name]


def test_saves_in_one_process_spare_each_other(tmp_path):
    with saving(tmp_path / "out") as first:
        first.write_text("first")
        with saving(tmp_path / "out") as second:
            second.write_text("second")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["first"]


@pytest.mark.parametrize("has_locks", [False, True])
def test_where_no_lock_can_tell_only_an_old_leftover_goes(tmp_path, monkeypatch, has_locks):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(FileNotFoundError), saving(tmp_path / "stopped") as stopped:
        if has_locks:
            monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
        save_weights(tmp_path / "w", {"w": 1.0})
        assert stopped.exists()
        for path in (stopped.parent, *stopped.parent.iterdir()):
            os.utime(path, (0, 0))
        save_weights(tmp_path / "w", {"w": 2.0})
        assert names_in(tmp_path) == ["w"]
