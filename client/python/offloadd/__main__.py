"""python -m offloadd"""

import argparse
import sys

from ._config.config import Config
from ._config.report import report
from ._errors import ConfigError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m offloadd")
    about = "say what each key of a DeepSpeed config will do here; exit with 1 if it is refused"
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "config", help=about, description=about
    )
    command.add_argument("file", metavar="FILE")
    try:
        config = Config(parser.parse_args(arguments).file)
    except ConfigError as error:
        print(f"offloadd: {error}", file=sys.stderr)
        return 1
    print(report(config))
    return 1 if config.refused else 0


if __name__ == "__main__":
    sys.exit(main())
