"""Installs packages from conda-forge, on a machine that has no conda tool.

usage: conda_install.py PREFIX SPEC...
"""

import asyncio
import os
import sys

import rattler


async def install(prefix: str, *specs: str) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(*sys.argv[1:]))
    os._exit(0)  # Its threads can abort Python's own shutdown.
