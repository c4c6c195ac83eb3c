"""These install what `./run package` has made. Run them with `./run package-test`."""

import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from daemons import ROOT


@pytest.fixture(scope="session")
def open_folder():
    """Outside the checkout, and open to every user."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


@pytest.fixture(scope="session")
def sdk(open_folder):
    with tarfile.open(max((ROOT / "build/dist").glob("*.tar.gz"))) as archive:
        archive.extractall(open_folder, filter="tar")
    return next(open_folder.glob("offloadd-*-linux-*"))


@pytest.fixture(scope="session")
def download_deb(open_folder):
    """Unpacks a Debian package, whose services must not start here."""

    def download(name):
        folder = Path(tempfile.mkdtemp(dir=open_folder))
        folder.chmod(0o777)
        subprocess.run(["apt-get", "-qq", "download", name], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "-x", *folder.glob("*.deb"), folder], check=True)
        return folder

    return download
