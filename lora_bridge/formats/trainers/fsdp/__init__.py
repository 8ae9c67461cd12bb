"""Trainers that adapt transformers' own modules, and so save PEFT's keys."""

from ....conversion.format import Reader
from . import automodel, hf_trainer, skyrl, swift, verl

# SkyRL leaves rank files too, but its export is far smaller.
TRAINERS: tuple[Reader, ...] = (skyrl.READER, verl.READER, hf_trainer.READER, automodel.READER, swift.READER)
