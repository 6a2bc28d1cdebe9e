"""The models that `demo` and `bench step` train: built-in ones, and those of Hugging Face.

To add a built-in model, write a module here with ``trainer(tokens)``, which returns a `Trainer` for
a ``[1, seq]`` tensor of bytes, and list it in `BUILT_IN`.
"""

from importlib import import_module
from typing import Any

# The module for each value of --model.
BUILT_IN: dict[str | None, str] = {
    None: "transformer",
    "hybrid": "hybrid",
    "video": "video",
}


def load_trainer(name: str | None, folder: str | None, tokens: Any) -> Any:
    """A trainer with the same weights on every rank. ``folder`` is None for a built-in model."""
    import torch

    torch.manual_seed(0)
    if folder is None:
        trainer = import_module(f"{__name__}.{BUILT_IN[name]}").trainer(tokens)
    else:
        trainer = import_module(f"{__name__}.huggingface").trainer(folder, tokens)
    # Dropout would draw other masks on the ranks than in one process.
    trainer.model.eval().to(tokens.device)
    return trainer
