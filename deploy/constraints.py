"""Prints the versions in uv.lock as a constraints file for pip, so that a host needs no uv."""

import tomllib
from pathlib import Path

lock = tomllib.loads((Path(__file__).resolve().parent.parent / "uv.lock").read_text())
for package in lock["package"]:
    if "registry" in package["source"]:
        # A package is listed once for each range of Pythons that gets its own version.
        markers = " or ".join(f"({each})" for each in package.get("resolution-markers", ()))
        print(f"{package['name']}=={package['version']}" + (f"; {markers}" if markers else ""))
