"""The time of a trial's latest batch, which distinguishes a slow trial from one that hangs."""

import time


class Heartbeat:
    def __init__(self) -> None:
        self.record()

    def record(self) -> None:
        self._recorded_at = time.monotonic()

    def get_idle_seconds(self) -> float:
        return time.monotonic() - self._recorded_at
