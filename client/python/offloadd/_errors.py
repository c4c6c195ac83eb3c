class Error(RuntimeError):
    """The base of every error that offloadd raises."""

    __module__ = "offloadd"


class ConfigError(Error, ValueError):
    """A setting, argument or usage was refused. Nothing has changed."""

    __module__ = "offloadd"


class CapacityError(Error):
    """There is not enough memory, or not enough NVMe. Nothing has changed."""

    __module__ = "offloadd"


class DataLossError(Error):
    """The optimizer's state has gone, or is not one whole step."""

    __module__ = "offloadd"


class StorageError(Error):
    """A file could not be read or written, or is damaged. The optimizer has not changed."""

    __module__ = "offloadd"
