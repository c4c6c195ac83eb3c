"""python -m offloadd"""

import argparse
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
    parser = argparse.ArgumentParser(prog="python -m offloadd")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "say what each key of a DeepSpeed config will do here; exit with 1 if it is refused"
    commands.add_parser("config", help=about, description=about).add_argument(
        "file", metavar="FILE"
    )
    about = "run a command in which `import deepspeed` finds offloadd; exit with its status"
    run = commands.add_parser("run", help=about, description=about, usage="%(prog)s COMMAND...")
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND...")
    given = parser.parse_args(arguments)
    if "file" in given:
        return _check_config(given.file)
    words = given.words[given.words[:1] == ["--"] :]
    if not words:
        run.error("name the command to run")
    return _stand_in.run(words)


if __name__ == "__main__":
    sys.exit(main())
