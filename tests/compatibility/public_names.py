"""What users may rely on, one fact a line: python -m tests.compatibility.public_names

It only ever adds lines to public_names.txt, because what was once public stays so.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import typing
from pathlib import Path
from types import SimpleNamespace

from safetensors.torch import save_file

import lora_bridge
from lora_bridge import refit
from tests.mock_servers import MockVllm
from tests.support import case, copy_tree

RECORD = Path(__file__).with_suffix(".txt")
WIDE_TERMINAL = {"COLUMNS": "400"}

# These promise a position and a keyword for the Megatron model, but not that the two are one parameter.
FIRST_NAME_IS_FREE = ("load_into_megatron", "from_megatron")
PUBLIC_OF_ADAPTER = ("format", "notes", "describe")
OPERATORS = ("__bool__", "__iter__")

ADAPTER, OTHER_ADAPTER, DORA = case("qwen3_moe-all"), case("qwen3_moe-gate_up"), case("refused/llama-dora")


def recorded():
    return set(RECORD.read_text().splitlines())


def resolved(function, annotation):
    return eval(annotation, inspect.unwrap(function).__globals__) if isinstance(annotation, str) else annotation


def parameter_facts(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, parameter in enumerate(parameters, 1):
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{name}() takes any number of positional arguments"
        elif parameter.kind is parameter.VAR_KEYWORD:
            (typed_dict,) = typing.get_args(resolved(function, parameter.annotation))
            for keyword in typed_dict.__annotations__:
                yield f"{name}() accepts keyword {keyword}"
                yield f"{name}() defaults {keyword} to None"
        else:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name}() takes {position} positional argument{'s' * (position > 1)}"
                if position > 1 or name not in FIRST_NAME_IS_FREE:
                    yield f"{name}() has {parameter.name} at position {position}"
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                yield f"{name}() accepts keyword {parameter.name}"
            if parameter.default is not parameter.empty:
                yield f"{name}() defaults {parameter.name} to {parameter.default!r}"


def member_facts(name, holder, members):
    for member in members:
        yield f"{name} has {member}"
        if inspect.isroutine(value := getattr(holder, member, None)) and member not in OPERATORS:
            yield from parameter_facts(f"{name}.{member}", value)


def public_members(holder):
    """Of a class or an instance, less what it has from being a tuple or an exception."""
    kind = holder if inspect.isclass(holder) else type(holder)
    built_in = {member for base in kind.__mro__ if base.__module__ == "builtins" for member in dir(base)}
    return [member for member in set(dir(holder)) - built_in if not member.startswith("_") or member in OPERATORS]


def export_facts():
    for module in (lora_bridge, refit):
        for name in module.__all__:
            yield f"{module.__name__} exports {name}"
            value = getattr(module, name)
            if value is lora_bridge.Adapter:  # its constructor and its other fields are private
                continue
            if callable(value) and value is not refit.Receiver:  # a protocol has no constructor
                yield from parameter_facts(name, value)
            if inspect.isclass(value):
                yield from member_facts(name, value, public_members(value))
                for base in value.__mro__[1:]:
                    if base in (Exception, tuple) or base.__name__ in (*lora_bridge.__all__, *refit.__all__):
                        yield f"{name} is a kind of {base.__name__}"


def result_facts(base, scratch):
    report = lora_bridge.check(DORA, model=DORA.base, consumer="vllm")
    difference = lora_bridge.diff(ADAPTER, OTHER_ADAPTER, model=base)
    load = lora_bridge.load_into_megatron
    records = {
        "Conversion": type(lora_bridge.convert(ADAPTER, to="peft", model=base)),
        "Report": type(report),
        "Finding": type(report.findings[0]),
        "Difference": type(difference),
        "ModuleDifference": type(difference.modules[0]),
        "Merge": type(lora_bridge.merge(ADAPTER, scratch / "result", model=base)),
        "Loading": resolved(load, inspect.signature(load).return_annotation),
        "Push": lora_bridge.Push,
        "Push.servers": typing.get_args(typing.get_type_hints(lora_bridge.Push)["servers"])[0],
        "Verification": lora_bridge.Verification,
        "TensorInfo": refit.TensorInfo,
    }
    for name, record in records.items():
        yield from member_facts(name, record, public_members(record))
        for position, field in enumerate(inspect.signature(record).parameters, 1):
            yield f"{name} has {field}"
            yield f"{name} has {field} as field {position}"
    instances = {
        "LoraBridgeError": lora_bridge.LoraBridgeError("a problem"),
        "RefitError": refit.RefitError("a problem"),
        "WeightStream": refit.WeightStream(base, ADAPTER),
        "BlockMajorK": refit.BlockMajorK((4, 64)),
    }
    for name, instance in instances.items():
        yield from member_facts(name, instance, public_members(instance))
    adapter = lora_bridge.open_adapter(ADAPTER, model=base)
    yield from member_facts("Adapter", adapter, [member for member in PUBLIC_OF_ADAPTER if hasattr(adapter, member)])


def help_rows(cli, *command):
    """The title of each row's panel, and the row. Lines that only continue a row are left out."""
    text = re.sub(r"\x1b\[[\d;]*m", "", cli(*command, "--help").out)
    for title, panel in re.findall(r"╭─ (.+?) ─+╮\n(.*?)╰", text, re.DOTALL):
        for row in re.findall(r"^│ [* ]{0,5}([^*\s].*?) *│$", panel, re.MULTILINE):
            yield title, row


def command_facts(cli, *command):
    name, arguments = " ".join(["lora-bridge", *command]), 0
    for title, row in help_rows(cli, *command):
        if row.startswith("-"):
            flags, rest = re.match(r"((?:--?[\w-]+[, ]*)+)(.*)", row).groups()
            choices = re.match(r"[<\[{(]?([\w.-]+(?:\|[\w.-]+)+)", rest)
            for flag in re.findall(r"[\w-]+", flags):
                yield f"{name} accepts {flag}"
                yield from (f"{name} accepts {flag} {choice}" for choice in (choices[1].split("|") if choices else ()))
        elif title == "Arguments":
            arguments += 1
            yield f"{name} has {row.split()[0].lower()} at position {arguments}"
        else:
            yield f"{name} has the command {row.split()[0]}"
            yield from command_facts(cli, *command, row.split()[0])


def key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict) and path not in (".config", ".shares_kept"):  # their keys are not ours
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")


def json_facts(cli, base, scratch, url):
    missing = scratch / "missing"
    runs = [
        ("prints", "inspect", ADAPTER, "--plot", "--spectrum", "--model", base),
        ("prints", "inspect", DORA, "--model", DORA.base),
        ("prints", "check", ADAPTER, "--for", "sglang", "--model", base),
        ("prints", "convert", ADAPTER, scratch / "converted", "--to", "vllm", "--model", base),
        ("prints", "combine", ADAPTER, "--into", scratch / "combined", "--to", "vllm", "--model", base),
        ("prints", "diff", ADAPTER, OTHER_ADAPTER, "--model", base),
        ("prints", "merge", ADAPTER, scratch / "merged", "--model", base),
        ("prints", "push", ADAPTER, url, "--through", scratch / "shared", "--model", base, "--same-base"),
        ("prints", "verify", ADAPTER, url, "--model", base, "--same-base"),
        ("refuses with", "push", missing, url),
        ("refuses with", "verify", missing, url),
        ("refuses with", "inspect", missing),
        ("refuses with", "check", missing),
        ("refuses with", "convert", missing, scratch / "never", "--to", "vllm"),
        ("refuses with", "diff", missing, missing),
        ("refuses with", "merge", missing, scratch / "never"),
    ]
    for verb, command, *arguments in runs:
        for path in key_paths(json.loads(cli(command, *arguments, "--json").out)):
            yield f"lora-bridge {command} --json {verb} {path}"


def current(cli, scratch):
    base = copy_tree(ADAPTER.base, scratch / "base")
    save_file(ADAPTER.update, base / "model.safetensors")  # any weights of the right shapes will do
    with MockVllm(base) as server:
        printed = set(json_facts(cli, base, scratch, server.url))
    return {*export_facts(), *result_facts(base, scratch), *command_facts(cli), *printed}


def run_command(*arguments):
    command = [sys.executable, "-m", "lora_bridge", *arguments]
    return SimpleNamespace(
        out=subprocess.run(command, env=os.environ | WIDE_TERMINAL, capture_output=True, text=True).stdout
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        facts = recorded() | current(run_command, Path(scratch))
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
