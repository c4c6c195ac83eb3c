"""A config whose keys have been read, and then judged together."""

import logging

from .._errors import ConfigError
from . import rules
from .reading import REFUSED, WARNING, Finding, Reading, shown


class Config(Reading):
    def __init__(self, source: object) -> None:
        """Raises only if there is nothing to judge. See `check`."""
        super().__init__(source)
        rules.apply(self)

    @property
    def refused(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == REFUSED]

    def check(self, quiet: bool = False) -> "Config":
        """Raises all refusals as one error, and logs the warnings."""
        if self.refused:
            lines = [f"{shown(f.path)[1:-1]}: {f.text}" for f in self.refused]
            raise ConfigError("the config is refused: " + "; ".join(lines))
        for verdict, path, why in () if quiet else self.findings:
            level = logging.WARNING if verdict == WARNING else logging.DEBUG
            logging.getLogger("offloadd").log(level, "offloadd: %s: %s", shown(path)[1:-1], why)
        return self
