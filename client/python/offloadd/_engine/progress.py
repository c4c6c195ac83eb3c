"""How far an engine has come."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass
class Progress:
    global_steps: int = 0  # Skipped ones too.
    skipped_steps: int = 0
    micro_steps: int = 0
    global_samples: int = 0

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "Progress":
        return cls(
            **{field.name: int(saved.get(field.name, 0)) for field in dataclasses.fields(cls)}
        )

    def count_step(self, samples: int, skipped: bool) -> None:
        self.global_steps += 1
        self.skipped_steps += skipped
        self.global_samples += samples
