"""Runs `ranklink doctor`, and holds every report to the rules that all must keep."""

import json

from tests.tools.daemons import cli


def doctor(run_dir, *peers, **options):
    """The findings, in lists by code."""
    flags = [f"--run-dir={run_dir}"] if run_dir else []
    done = cli("doctor", "--json", *flags, *(f"--peer={peer}" for peer in peers), **options)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    found = {}
    for finding in report["findings"]:
        assert bool(finding["fix"]) == (finding["severity"] != "ok"), finding
        found.setdefault(finding["code"], []).append(finding)
    assert (done.returncode, report["ok"]) == ((1, False) if faults(found) else (0, True))
    return found


def faults(found):
    return {code for code, each in found.items() if any(f["severity"] == "fault" for f in each)}


def said(found, code):
    return "\n".join(f"{finding['text']}; {finding['fix']}" for finding in found[code])
