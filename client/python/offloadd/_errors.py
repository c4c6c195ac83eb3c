class Error(RuntimeError):
    """The base of every error that offloadd raises."""

    __module__ = "offloadd"


class ConfigError(Error, ValueError):
    """A setting, argument or usage was refused. Nothing has changed."""

    __module__ = "offloadd"


class CapacityError(Error):
    """There is not enough memory. Nothing has changed."""

    __module__ = "offloadd"


class DataLossError(Error):
    """The daemon has gone, and the optimizer's state with it."""

    __module__ = "offloadd"
