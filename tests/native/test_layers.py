"""The native folders stand in layers, and a transport is a plug-in."""

import re
from pathlib import Path

NATIVE = Path(__file__).parents[2] / "clients/native"
LAYERS = ["base", "device", "transport", "protocol", "progress", "collective", "binding"]
TRANSPORTS = [each.name for each in (NATIVE / "transport").iterdir() if each.is_dir()]
SOURCES = {
    each.relative_to(NATIVE): each.read_text()
    for pattern in ("*.h", "*.cpp")
    for each in NATIVE.rglob(pattern)
}


def test_no_folder_includes_a_higher_one():
    includes = [
        (path, folder)
        for path, text in SOURCES.items()
        for folder in re.findall(r'#include "(\w+)/', text)
    ]
    assert len(includes) > len(SOURCES)
    assert not [
        (path, folder)
        for path, folder in includes
        if LAYERS.index(folder) > LAYERS.index(path.parts[0])
    ]


def test_only_the_transports_and_their_bindings_name_a_transport():
    name = re.compile(f"(?<![a-z])({'|'.join([*TRANSPORTS, 'rdma'])})", re.IGNORECASE)
    naming = {path for path, text in SOURCES.items() if name.search(text)}
    assert {path.parent for path in naming} == {
        Path("binding/transports"),
        *(Path("transport", each) for each in TRANSPORTS),
    }
