"""The rows of a server's table, as its survey gives them and as the package holds them."""

import json
import tempfile
from pathlib import Path

import msgspec


def row(survey, name):
    """The row of a model type or an architecture, or None. Then why the class could not be built, if so."""
    if name[0].isupper():
        found, reason = survey.of_architecture(name), None
    else:
        with tempfile.TemporaryDirectory() as folder:
            found, reason = survey.of_model_type(name, Path(folder))
    return (None if found is None else msgspec.convert(found, survey.ROW)), reason


def write(record, rows):
    lines = (f"  {json.dumps(name)}: {json.dumps(msgspec.to_builtins(own))}" for name, own in sorted(rows.items()))
    record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
