"""Sample rank tables, and edits to them."""

import copy
import json
from pathlib import Path

TABLES = Path(__file__).parents[1] / "fixtures/tables"
ABSENT = object()


def sample(name):
    return json.loads((TABLES / f"{name}.json").read_text())


def edit(document, changes):
    """Its JSON, with the value at each path replaced or removed."""
    document = copy.deepcopy(document)
    for path, value in changes.items():
        steps = path.replace("]", "").replace("[", ".").split(".")
        *parents, last = (int(step) if step.isdigit() else step for step in steps)
        holder = document
        for step in parents:
            holder = holder[step]
        if value is ABSENT:
            del holder[last]
        else:
            holder[last] = value
    return json.dumps(document).encode()


def paths(value, path=""):
    """Of every value inside a document."""
    if isinstance(value, dict):
        inner = [(f"{path}.{key}".lstrip("."), item) for key, item in value.items()]
    else:
        items = value if isinstance(value, list) else []
        inner = [(f"{path}[{index}]", item) for index, item in enumerate(items)]
    return [each for name, item in inner for each in (name, *paths(item, name))]
