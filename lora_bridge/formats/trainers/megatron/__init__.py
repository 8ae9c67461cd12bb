"""Trainers that adapt Megatron's modules. Each finds its folder and translates its settings for Bridge's reader."""

from ....conversion.format import Reader
from . import miles, nemo, nemo_rl, skyrl, swift, verl

TRAINERS: tuple[Reader, ...] = tuple(trainer.READER for trainer in (verl, skyrl, miles, nemo_rl, nemo, swift))
