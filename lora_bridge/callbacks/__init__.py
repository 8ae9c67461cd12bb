"""Callbacks that keep servers at a trainer's latest step."""

from .bridge import PushFromBridge
from .pushing import PushedStep
from .trainer import PushFromTrainer

__all__ = ["PushFromBridge", "PushFromTrainer", "PushedStep"]
