"""The config's tensorboard and csv_monitor output, under DeepSpeed's names."""

import csv
import logging
from pathlib import Path
from typing import Any

from .._config.config import Config

_log = logging.getLogger("offloadd")


def _folder(config: Config, section: str) -> Path | None:
    if not config[f"{section}.enabled"]:
        return None
    parts = config[f"{section}.job_name"].split("/")
    inside = [part.replace(".", "%2E") if part == ".." else part for part in parts]
    folder = Path(config[f"{section}.output_path"]).expanduser().absolute().joinpath(*inside)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class Monitor:
    def __init__(self, config: Config, writes: bool) -> None:
        self.enabled = bool(config["tensorboard.enabled"] or config["csv_monitor.enabled"])
        self._csv = _folder(config, "csv_monitor") if writes else None
        self._board: Any = None
        if writes and (folder := _folder(config, "tensorboard")):
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                _log.warning("offloadd: tensorboard is enabled, but is not installed")
            else:
                self._board = SummaryWriter(folder)

    def write_events(self, events: list[tuple[str, float, int]]) -> None:
        """Each has a name, a value and the samples so far. A full disk does not end the run."""
        try:
            for event in events:
                if self._board:
                    self._board.add_scalar(*event)
                if self._csv:
                    self._append(self._csv, *event)
            if self._board:
                self._board.flush()
        except OSError as error:
            _log.warning("offloadd: the monitors are switched off: %s", error)
            self._csv = self._board = None

    @staticmethod
    def _append(folder: Path, name: str, value: float, samples: int) -> None:
        path = folder / (name.replace("/", "_").replace(" ", "_") + ".csv")
        with path.open("a", newline="") as file:
            header = [] if file.tell() else [("step", name.rpartition("/")[2])]
            csv.writer(file).writerows([*header, (samples, float(value))])

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._csv = self._board = None
