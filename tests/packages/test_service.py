"""The .deb under a real systemd, in a Debian guest with no network, emulated by QEMU."""

import os
import re
import shutil
from pathlib import Path

import pytest
from daemons import ROOT, make_certificate, output_of

HERE = Path(__file__).parent
INIT = """#!/busybox sh
/busybox mkdir /new
/busybox mount -t tmpfs -o mode=755 root /new
/busybox tar -C /new -xf /root.tar
exec /busybox switch_root /new /lib/systemd/systemd
"""
UNIT = """[Unit]
Requires=multi-user.target
After=multi-user.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
ExecStart=/test/guest.sh
StandardOutput=tty
"""


def debian_root():
    root = Path(os.environ["OFFLOADD_CACHE"]) / "guest"
    if not (root / "whole").exists():
        shutil.rmtree(root, ignore_errors=True)
        form = "$(ORIGIN) $(RELEASE) $(REPO_URI)"
        sources = output_of("apt-get", "indextargets", "--format", form, "Created-By: Packages")
        release, mirror = re.search(r"^Debian ([a-z]+) (\S+)$", sources, re.M).groups()
        output_of("debootstrap", "--variant=minbase", "--include=systemd", release, root, mirror)
        (root / "whole").touch()
    return root


def make_initrd(folder, sdk):
    test = folder / "extra/test"
    test.mkdir(parents=True)
    test.chmod(0o777)
    make_certificate(test)
    (test / "token").write_text("0123456789abcdef")
    shutil.copy(HERE / "guest.sh", test)
    shutil.copy(max((ROOT / "build/dist").glob("*.deb")), test / "offloadd.deb")
    link = (f"-I{sdk}/include", f"-L{sdk}/lib", "-loffload")
    output_of("g++", "-std=c++20", "-O2", HERE / "trainer.cc", *link, "-o", test / "trainer")
    (folder / "extra/etc/systemd/system").mkdir(parents=True)
    (folder / "extra/etc/systemd/system/test.service").write_text(UNIT)
    sources = ("-C", debian_root(), ".", "-C", folder / "extra", ".")
    output_of("tar", "--exclude=./var/cache/apt", "-cf", folder / "root.tar", *sources)
    shutil.copy("/bin/busybox", folder)
    (folder / "init").write_text(INIT)
    (folder / "init").chmod(0o755)
    output_of("cpio", "-oH", "newc", "-F", "initrd", cwd=folder, input="init\nbusybox\nroot.tar\n")
    return folder / "initrd"


@pytest.mark.timeout(1800)
def test_a_users_job_keeps_its_bits_through_restarts_kills_and_upgrades(
    tmp_path, sdk, download_deb
):
    depends = output_of("apt-cache", "depends", "linux-image-cloud-amd64")
    kernel = next(download_deb(re.search(r"Depends: (\S+)", depends)[1]).glob("boot/vmlinuz*"))
    machine = "-accel tcg -cpu max -smp 2 -m 3G -nodefaults -nographic -serial stdio -no-reboot"
    for node in (0, 1):
        machine += f" -object memory-backend-ram,id=m{node},size=1536M"
        machine += f" -numa node,cpus={1 - node},memdev=m{node}"
    boot = "console=ttyS0 quiet panic=-1 systemd.unit=test.service systemd.mask=getty.target"
    files = ("-kernel", kernel, "-initrd", make_initrd(tmp_path, sdk), "-append", boot)
    console = output_of("qemu-system-x86_64", *machine.split(), *files, input="", timeout=1200)
    print(console)
    assert re.search("^RESULT passed", console, re.M)
