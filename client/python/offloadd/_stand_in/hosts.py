"""Which devices of which machines the `deepspeed` launcher uses."""

import argparse
import os
import re
from pathlib import Path

from .._errors import ConfigError
from . import say

Hosts = dict[str, list[int]]  # The numbers of each machine's devices.
DEFAULT_HOSTFILE = "/job/hostfile"
_MOST_SLOTS = 4096


def read_hostfile(path: str) -> Hosts:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the hostfile {path!r}: {error}") from None
    hosts: Hosts = {}
    for number, line in enumerate(lines, 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        found = re.fullmatch(r"(\w[\w.@:-]*)\s+slots\s*=\s*(\d+)", text)
        if not found or not 0 < int(found[2]) <= _MOST_SLOTS:
            raise ConfigError(f"line {number} of {path!r} is not like 'name slots=8': {text!r}")
        if found[1] in hosts:
            raise ConfigError(f"{path!r} names {found[1]!r} twice")
        hosts[found[1]] = list(range(int(found[2])))
    if not hosts:
        raise ConfigError(f"the hostfile {path!r} names no machine")
    return hosts


def _named(text: str, hosts: Hosts) -> Hosts:
    """Reads `first:0,1@second`, in which a name alone stands for all its devices."""
    chosen: Hosts = {}
    for part in text.split("@"):
        name, _, listed = (each.strip() for each in part.partition(":"))
        if name not in hosts:
            raise ConfigError(f"{name!r} is not one of the machines: {', '.join(hosts)}")
        devices = [each.strip() for each in listed.split(",")] if listed else hosts[name]
        if unknown := [each for each in devices if str(each) not in map(str, hosts[name])]:
            raise ConfigError(f"{name!r} has no device {unknown[0]!r}")
        chosen[name] = sorted({*chosen.get(name, []), *map(int, devices)})
    return chosen


def chooses_devices(flags: argparse.Namespace) -> bool:
    return bool(flags.include or flags.exclude or flags.num_gpus > 0)


def _this_machine(flags: argparse.Namespace) -> Hosts:
    """Without a GPU, --num_gpus gives the number of ranks."""
    if chooses_devices(flags) and os.environ.get("CUDA_VISIBLE_DEVICES"):
        say("the launcher's flags choose among all GPUs, so CUDA_VISIBLE_DEVICES is ignored")
        del os.environ["CUDA_VISIBLE_DEVICES"]
    import torch

    count = torch.cuda.device_count()
    if not count:
        count = _MOST_SLOTS if ":" in flags.include else min(max(flags.num_gpus, 1), _MOST_SLOTS)
    return {"localhost": list(range(count))}


def choose(flags: argparse.Namespace) -> Hosts:
    if flags.include and flags.exclude:
        raise ConfigError("give either --include or --exclude")
    if (flags.include or flags.exclude) and max(flags.num_gpus, flags.num_nodes) > 0:
        raise ConfigError("--num_gpus and --num_nodes cannot go with --include or --exclude")
    has_file = flags.hostfile not in (DEFAULT_HOSTFILE, "None") or os.path.exists(flags.hostfile)
    hosts = read_hostfile(flags.hostfile) if has_file else _this_machine(flags)
    if flags.include:
        wanted = _named(flags.include, hosts)
        hosts = {name: wanted[name] for name in hosts if name in wanted}
    for name, devices in _named(flags.exclude, hosts).items() if flags.exclude else ():
        hosts[name] = [device for device in hosts[name] if device not in devices]
    hosts = {name: devices for name, devices in hosts.items() if devices}
    if not hosts or flags.num_nodes > len(hosts):
        raise ConfigError(f"there are only {len(hosts)} machines to use: see --hostfile")
    hosts = dict(list(hosts.items())[: flags.num_nodes if flags.num_nodes > 0 else None])
    for name, devices in hosts.items():
        if flags.num_gpus > len(devices):
            raise ConfigError(f"--num_gpus is {flags.num_gpus}, but {name!r} has {len(devices)}")
        hosts[name] = devices[: flags.num_gpus if flags.num_gpus > 0 else None]
    return hosts
