"""python -m offloadd"""

import argparse
import os
import sys

from . import _stand_in
from ._config.config import Config
from ._config.report import report
from ._errors import ConfigError


def _check_config(file: str) -> int:
    try:
        config = Config(file)
    except ConfigError as error:
        print(f"offloadd: {error}", file=sys.stderr)
        return 1
    print(report(config))
    return 1 if config.refused else 0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m offloadd", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "say what each key of a DeepSpeed config will do here; exit with 1 if it is refused"
    commands.add_parser("config", help=about, description=about).add_argument(
        "file", metavar="FILE"
    )
    about = "run a command in which `import deepspeed` finds offloadd; exit with its status"
    usage = "%(prog)s [FLAG]... COMMAND..."
    run = commands.add_parser("run", help=about, description=about, usage=usage, allow_abbrev=False)
    run.add_argument("--address", help="the daemon: unix:PATH or HOST:PORT")
    run.add_argument("--nvme", metavar="FOLDER", type=os.path.abspath, help="keep the state there")
    run.add_argument("--job", metavar="NAME", help="keep the state if the command is killed")
    run.add_argument("--resume", action="store_true", help="go on from that job's last step")
    run.add_argument(
        "--resume-from",
        metavar="FOLDER",
        type=os.path.abspath,
        help="go on from the job or from the last checkpoint there, whichever is newer",
    )
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND...")
    given = parser.parse_args(arguments)
    if "file" in given:
        return _check_config(given.file)
    words = given.words[given.words[:1] == ["--"] :]
    if not words:
        run.error("name the command to run")
    if given.resume and not given.job and not given.resume_from:
        run.error("--resume needs --job NAME")
    if "" in (given.job, given.address):
        run.error("--job and --address cannot be empty")
    given.resume = given.resume_from or given.resume
    names = ("address", "nvme", "job", "resume")
    return _stand_in.run(words, {name: vars(given)[name] for name in names if vars(given)[name]})


if __name__ == "__main__":
    sys.exit(main())
