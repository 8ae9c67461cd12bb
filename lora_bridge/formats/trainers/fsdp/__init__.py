"""Trainers that adapt transformers' own modules, and so save PEFT's keys."""

from ....conversion.format import Reader

TRAINERS: tuple[Reader, ...] = ()
