"""The `deepspeed` command. It starts torchrun on each machine, through ssh if there are several."""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from .._errors import ConfigError
from . import SETTINGS, become, hosts, say

ENVIRONMENT_FILE = ".deepspeed_env"
_FORWARDED = ("GLOO_", "NCCL_", "OFFLOADD_", "PYTHON", "UCX_")  # The starts of variables' names.
_OWN = (SETTINGS, "OFFLOADD_PYTHON", "OFFLOADD_STAND_IN")
_STOP_SECONDS = 60
_REFUSED = {
    "--autotuning": "leave it out",
    "--elastic_training": "use torchrun's own flags for that",
    "--launcher_args": "put the options in ~/.ssh/config",
    "--venv_script": f"list the variables that it sets in {ENVIRONMENT_FILE}",
}


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        name = self.option_strings[0]
        parser.error(f"offloadd's launcher does not offer {name}: {_REFUSED[name]}")


def _parser() -> argparse.ArgumentParser:
    about = "offloadd's stand-in for DeepSpeed's launcher. It starts one process for each GPU."
    parser = argparse.ArgumentParser("deepspeed", description=about, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--num_gpus",
        "--num_gpu",
        "--num_accelerators",
        type=int,
        default=-1,
        help="on each machine",
    )
    add("-i", "--include", default="", help="such as first:0,1@second")
    add("-e", "--exclude", default="", help="in the same form")
    add("-H", "--hostfile", default=hosts.DEFAULT_HOSTFILE, help="lines like 'name slots=8'")
    add("--num_nodes", type=int, default=-1)
    add("--master_addr", default="", help="by default, the first machine")
    add("--master_port", type=int, default=29500)
    add("--launcher", default="pdsh", type=str.lower, help="pdsh or ssh, which both use ssh")
    add("--ssh_port", type=int)
    add("--no_ssh", action="store_true", help="start only the machine of --node_rank, here")
    add("--node_rank", type=int, default=-1)
    add("--force_multi", action="store_true", help="use ssh even for one machine")
    add("--module", action="store_true", help="the script is a module, as for python -m")
    add("--no_python", action="store_true", help="the script is a program")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank to the script")
    add("--enable_each_rank_log", metavar="FOLDER", help="write each rank's output there")
    for idle in ("--bind_cores_to_rank", "--no_ssh_check", "--save_pid", "--quiet", "-q"):
        add(idle, action="store_true", help="has no effect")
    for idle in ("--bind_core_list", "--log_level"):
        add(idle, help="has no effect")
    for refused in _REFUSED:
        add(refused, nargs="?" if refused != "--elastic_training" else 0, action=_Refuse)
    add("script")
    add("arguments", nargs=argparse.REMAINDER)
    return parser


def _torchrun(flags: argparse.Namespace, chosen: hosts.Hosts, node: int) -> list[str]:
    first = next(iter(chosen)).rpartition("@")[2] if len(chosen) > 1 else "127.0.0.1"
    options = {
        "nnodes": len(chosen),
        "node-rank": node,
        "nproc-per-node": len(list(chosen.values())[node]),
        "master-addr": flags.master_addr or first,
        "master-port": flags.master_port,
    }
    if flags.enable_each_rank_log not in (None, "None"):
        options |= {"log-dir": flags.enable_each_rank_log, "redirects": 3}
    python = [] if flags.no_python else [sys.executable, "-u", *["-m"] * flags.module]
    place = 0 if flags.no_local_rank else len(python) + 1
    return [
        *(sys.executable, "-m", "torch.distributed.run", "--no-python"),
        *(f"--{name}={value}" for name, value in options.items()),
        *(sys.executable, "-m", f"{__package__}.rank"),
        json.dumps([[*python, flags.script, *flags.arguments], place]),
    ]


def _visible(devices: list[int]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}


def _listed_variables() -> dict[str, str]:
    """Those in the user's files, of which the working folder's wins."""
    found = {}
    for folder in (Path.home(), Path.cwd()):
        if (path := folder / os.environ.get("DS_ENV_FILE", ENVIRONMENT_FILE)).is_file():
            for line in path.read_text(encoding="utf-8-sig").splitlines():
                name, equals, value = line.strip().removeprefix("export ").partition("=")
                if equals and name.strip().isidentifier():
                    found[name.strip()] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip())
    # Accelerate leaves all its variables in that file, and those of an earlier run must not count.
    return {name: value for name, value in found.items() if name not in _OWN}


def _over_ssh(flags: argparse.Namespace, chosen: hosts.Hosts, node: int) -> list[str]:
    name, devices = list(chosen.items())[node]
    variables = {k: v for k, v in os.environ.items() if k == "PATH" or k.startswith(_FORWARDED)}
    variables |= _listed_variables() | _visible(devices)
    words = ["env", *(f"{k}={v}" for k, v in variables.items()), *_torchrun(flags, chosen, node)]
    port = ["-p", str(flags.ssh_port)] if flags.ssh_port else []
    # With a terminal, the ranks get SIGHUP when ssh ends.
    return ["ssh", "-tt", *port, name, f"cd {shlex.quote(os.getcwd())} && {shlex.join(words)}"]


def _supervise(commands: list[list[str]]) -> int:
    """Ends all the machines when one fails, or when this process is told to end."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    processes: list[subprocess.Popen[bytes]] = []
    try:
        processes.extend(subprocess.Popen(each, stdin=subprocess.DEVNULL) for each in commands)
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                return next((code if code > 0 else 128 - code for code in codes if code), 0)
            time.sleep(0.1)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait(_STOP_SECONDS)


def _launch(flags: argparse.Namespace) -> int:
    if flags.module and flags.no_python:
        raise ConfigError("give either --module or --no_python")
    chosen = hosts.choose(flags)
    if flags.no_ssh and flags.node_rank not in range(len(chosen)):
        raise ConfigError(f"--no_ssh needs a --node_rank from 0 to {len(chosen) - 1}")
    if flags.no_ssh or (len(chosen) == 1 and not flags.force_multi):
        node = flags.node_rank if flags.no_ssh else 0
        is_limited = "CUDA_VISIBLE_DEVICES" in os.environ and not hosts.chooses_devices(flags)
        variables = {} if is_limited else _visible(list(chosen.values())[node])
        return become(_torchrun(flags, chosen, node), variables)
    if flags.launcher not in ("pdsh", "ssh"):
        raise ConfigError(
            f"--launcher {flags.launcher} is not offered. Start that launcher yourself, as in "
            "`srun python -m offloadd run python SCRIPT`, with MASTER_ADDR set"
        )
    return _supervise([_over_ssh(flags, chosen, node) for node in range(len(chosen))])


def main(args: list[str] | None = None) -> None:
    try:
        sys.exit(_launch(_parser().parse_args(args)))
    except (ConfigError, OSError, UnicodeError) as error:
        say(str(error))
        sys.exit(2)


if __name__ == "__main__":
    main()
