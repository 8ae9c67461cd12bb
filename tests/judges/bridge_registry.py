"""Every model that the installed Megatron-Bridge registers, importable on a CPU, with tiny configs for those that
transformers has."""

import ast
import contextlib
import copy
import functools
import importlib
import sys
from pathlib import Path
from typing import NamedTuple

import transformers

from tests.judges import bridge_import, bridge_model, derived_models, tiny_models, transformer_engine_cpu  # noqa: F401
from tests.judges.bridge_configs import FIELDS, MODEL_TYPES, OTHER_SIZES, SAME_HEADS, VARIANTS
from tests.zoo import shrinking

# isort: split
from megatron.bridge.models.conversion import param_mapping
from megatron.core.transformer import transformer_block

transformer_block.LayerNormImpl = transformer_engine_cpu.TENorm  # torch's own has no gain that is centred on zero
_MAPPINGS = {name: kind for name, kind in vars(param_mapping).items() if name.endswith("Mapping")}
vars(sys.modules["megatron.bridge.models"]).update(_MAPPINGS)  # as the `__init__` that is skipped would
_WRITTEN = [config for name, config in (tiny_models.CONFIGS | derived_models.CONFIGS).items() if name != "kimi_k2"]


class Registration(NamedTuple):
    """`has_class` is whether transformers has that architecture."""

    model_type: str
    architecture: str
    module: str
    has_class: bool


def load(name):
    """Import one of Bridge's modules, with placeholders for the GPU's libraries."""
    folders = name.split(".")[2:-1]
    for depth in range(2, len(folders) + 1):
        if ".".join(["megatron.bridge", *folders[:depth]]) not in sys.modules:
            bridge_import.skip_init(*folders[:depth])
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name.startswith("megatron.") or error.name in sys.modules:
            raise
        sys.modules[error.name] = bridge_import.Placeholder(error.name)
        sys.modules[error.name].__path__ = []
        return load(name)
    package = sys.modules[name.rpartition(".")[0]]
    with contextlib.suppress(Exception):  # Bridge finds a builder by its name in the package
        source = Path(package.__path__[0], "__init__.py").read_text()
        exec(source, vars(package) | {"__package__": package.__name__}, vars(package))
    for other_name, other in list(sys.modules.items()):
        if other_name.startswith(package.__name__) and "HAVE_TE" in vars(other):
            other.HAVE_TE = True
    return module


@functools.cache
def registrations():
    """They are read from the source, so that nothing is imported for a model that is not asked for."""
    found = []
    for path in sorted((bridge_import.ROOT / "models").rglob("*.py")):
        if path.parent.name != "conversion" and "register_bridge(" in path.read_text():
            module = ".".join(["megatron.bridge", *path.relative_to(bridge_import.ROOT).with_suffix("").parts])
            found += (_registration(module, call) for call in _calls_in(path))
    return found


def _calls_in(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return [
        node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "register_bridge"
    ]


def _registration(module, call):
    def value(keyword):
        node = next((given.value for given in call.keywords if given.arg == keyword), None)
        if not isinstance(node, ast.Name):
            return node and node.value
        found = node.id if hasattr(transformers, node.id) else getattr(load(module), node.id)
        return getattr(found, "__name__", found)

    architecture = value("source")
    config = getattr(getattr(transformers, architecture, None), "config_class", None)
    model_type = config.model_type if config else MODEL_TYPES.get(architecture) or value("model_type") or architecture
    return Registration(model_type, architecture, module, bool(config))


def configs_of(registration):
    """The last has other sizes than the first. Any between have other kinds of module."""
    model_type = registration.model_type
    written = [config for config in _WRITTEN if config["architectures"] == [registration.architecture]]
    if not written:
        shrinking.CLASSES[model_type] = registration.architecture
        written = [shrinking.tiny_config(model_type)]
    first, *others = (shrinking.merged(copy.deepcopy(config), FIELDS.get(model_type, {})) for config in written)
    variants = [shrinking.merged(first, fields) for fields in VARIANTS.get(model_type, ())]
    sizes = OTHER_SIZES | ({"num_attention_heads": 1} if model_type in SAME_HEADS else {})
    return [first, *others, *variants, _with_other_sizes(first, sizes)]


def _with_other_sizes(config, sizes):
    """Only the language model's."""
    for inner in ("thinker_config", "text_config"):
        if config.get(inner):
            return config | {inner: _with_other_sizes(config[inner], sizes)}
    return config | {name: config[name] * times for name, times in sizes.items() if type(config.get(name)) is int}
