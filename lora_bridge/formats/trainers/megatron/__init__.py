"""Trainers that adapt Megatron's modules."""

from ....conversion.format import Reader

TRAINERS: tuple[Reader, ...] = ()
