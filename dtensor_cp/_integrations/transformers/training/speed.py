"""The steps a second of an evaluation, which Trainer works out from the number of ranks."""

import math
from typing import Any

from transformers import TrainerCallback


class EvaluationSpeed(TrainerCallback):
    """Corrects metrics in place. Only a callback sees those of ``predict`` before the user's do."""

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}

    def note(self, prefix: str, samples: int, batch_size: int) -> None:
        self._steps[prefix] = math.ceil(samples / batch_size)

    def correct(self, metrics: dict[str, float]) -> None:
        for prefix in list(self._steps):
            if (name := f"{prefix}_steps_per_second") in metrics:
                steps = self._steps.pop(prefix)
                metrics[name] = round(steps / max(metrics[f"{prefix}_runtime"], 1e-4), 3)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self.correct(metrics)
