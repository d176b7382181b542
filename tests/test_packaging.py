"""What a user gets from a built wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LINKED = ["autotune_db", "backends", "rewrites"]

pytestmark = pytest.mark.xdist_group("packaging")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the sdist, from a copy, so that the checkout gains no build products."""
    folder = tmp_path_factory.mktemp("packaging")
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "dist", "build")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=litter)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, "source"]
    subprocess.run(command, cwd=folder, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield archive


def test_zyxc_is_the_only_top_level_package(wheel):
    folders = {name.split("/")[0] for name in wheel.namelist()}
    assert {name for name in folders if not name.endswith(".dist-info")} == {"zyxc"}


@pytest.mark.parametrize("package", LINKED)
def test_linked_packages_hold_their_code_and_data(wheel, package):
    expected = {
        f"zyxc/{path.relative_to(ROOT).as_posix()}"
        for path in (ROOT / package).rglob("[!.]*")
        if path.is_file() and path.suffix not in {".pyc", ".md"}
    }
    assert f"zyxc/{package}/__init__.py" in expected
    assert expected - set(wheel.namelist()) == set()


def test_the_wheel_trains_outside_the_checkout(wheel, tmp_path):
    wheel.extractall(tmp_path)
    script = "import zyxc.cli; print(zyxc.__file__); zyxc.cli.main(['train', '--epochs', '1'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "ZYXC_CACHE": str(tmp_path / "cache")}
    output = subprocess.check_output(
        [sys.executable, "-W", "error::UserWarning", "-c", script],
        cwd=tmp_path,
        env=environment,
        text=True,
    )
    assert output.startswith(str(tmp_path))
    assert "Held-out accuracy" in output
