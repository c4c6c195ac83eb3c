"""What `optimizer.last_step` returns."""

from dataclasses import dataclass, field


class Seconds(dict[str, float]):
    """Times by name, which are attributes too."""

    def __init__(self, send: float = 0, update: float = 0, wait: float = 0) -> None:
        super().__init__(send=send, update=update, wait=wait)

    @property
    def send(self) -> float:
        """The trainer's time in sending gradients, voting and committing."""
        return self["send"]

    @property
    def update(self) -> float:  # type: ignore[override]
        """The daemon's time in the update. Zero until the last weight is back."""
        return self["update"]

    @property
    def wait(self) -> float:
        """The trainer's time in waiting for the new weights, so far."""
        return self["wait"]


@dataclass(frozen=True)
class LastStep:
    number: int = 0  # Steps applied.
    grad_norm: float = 0.0  # Unscaled, and before clipping.
    skipped: bool = False
    loss_scale: float = 1.0  # What scale() multiplies by from now on.
    extra: bytes | None = None
    seconds: Seconds = field(default_factory=Seconds)
    early: float = 0.0  # The share of this rank's new weights that came from the early update.
