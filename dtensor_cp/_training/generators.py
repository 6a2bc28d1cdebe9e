"""The global random generators, which a loader draws from and a model too."""

import random
import sys
from importlib import import_module
from typing import Any

import torch


def generator_states(device_type: str) -> dict[str, Any]:
    states = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if device_type != "cpu":
        states["device"] = torch.get_device_module(device_type).get_rng_state()
    if "numpy.random" in sys.modules:
        states["numpy"] = sys.modules["numpy.random"].get_state()
    return states


def set_generator_states(states: dict[str, Any], device_type: str) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["cpu"])
    if "device" in states:
        torch.get_device_module(device_type).set_rng_state(states["device"])
    if "numpy" in states:
        import_module("numpy.random").set_state(states["numpy"])
