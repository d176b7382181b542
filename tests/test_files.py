import errno

import pytest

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
