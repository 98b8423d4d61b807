"""Check this node, and give each fault's fix.

It exits with 1 for a fault, and with 0 if there are only warnings. Limits, RDMA and NPUs are
checked for this shell, so run it as the job's user, where the job will run.
"""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from ranklink.cli.doctor import ascend, bundle, daemon, encryption, limits, rdma, single_copy
from ranklink.cli.doctor.finding import Finding, Severity
from ranklink.cli.output import counted, print_json, printable


def main(arguments: Namespace) -> int:
    findings = list(_findings(arguments))
    counts = Counter(finding.severity for finding in findings)
    faults, warnings = counts[Severity.FAULT], counts[Severity.WARNING]
    if arguments.json:
        print_json({"ok": not faults, "findings": list(map(asdict, findings))})
    else:
        _print(findings)
        print(f"\n{counted(faults, 'fault')}, {counted(warnings, 'warning')}")
    if arguments.bundle is not None:
        bundle.write(arguments, findings)
        print(f"wrote {printable(arguments.bundle)}", file=sys.stderr)
    return 1 if faults else 0


def _findings(arguments: Namespace) -> Iterator[Finding]:
    yield from daemon.check(arguments.run_dir, arguments.peer)
    yield encryption.check_library()
    yield from rdma.check()
    yield from ascend.check()
    yield limits.own_descriptors()
    yield limits.memlock(has_rdma=rdma.has_device())
    yield single_copy.check()


def _print(findings: list[Finding]) -> None:
    width = max(len(finding.code) for finding in findings)
    for finding in findings:
        label = "FAULT" if finding.severity is Severity.FAULT else finding.severity
        print(f"{label:<7}  {finding.code:<{width}}  {printable(finding.text)}")
        if finding.fix:
            print(f"{'':<7}  {'':<{width}}  fix: {printable(finding.fix)}")
