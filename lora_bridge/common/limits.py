"""Bounds on input, well above what a trillion-parameter model needs. Past them comes a quick refusal."""

HEADER_BYTES = 100_000_000  # the official safetensors reader stops here too
MANIFEST_BYTES = 400_000_000  # enough for the tensors of the largest header
DOCUMENT_BYTES = 100_000_000  # an index or a checkpoint's metadata
CONFIG_BYTES = 20_000_000
YAML_BYTES = 1_000_000
NESTING = 64
CONTAINERS = 4_000_000  # lists and objects in one document: each costs a hundred bytes in memory
TENSORS = 1_000_000  # in one file
TENSORS_IN_ALL = 4_000_000  # in a set of shards
DIMENSIONS = 8
SHARDS = 16_384
LAYERS = 1_024
EXPERTS = 16_384
EXPERTS_IN_ALL = 250_000  # over all layers; Kimi K2 has 23,040
MODULES = 400_000  # in a model that transformers builds
SIZE = 2**24  # any one dimension of a model
JOBS = 1_024
RANK = 16_384
PATTERN_LENGTH = 4_096
PATTERN_REPEATS = 1_000  # the product of a pattern's {n} counts
PATTERN_SECONDS = 5.0  # for all the regular expressions of one adapter
