"""The real core at 128 and 1,024 nodes of 8 ranks: messages, bytes and CPU time at the root."""

import gc

from ranklink.cli.output import print_table
from tests.tools.root_load import life


def main():
    # A collection would walk every node's tables, and be charged to whichever was running.
    gc.disable()
    rows = [
        [f"{nodes:,}", stage, f"{it.messages:,}", f"{it.nbytes:,}", f"{1000 * it.seconds:.0f}"]
        for nodes in (128, 1024)
        for stage, it in life(nodes)
    ]
    print_table(("nodes", "stage", "messages", "bytes", "CPU ms"), rows)


if __name__ == "__main__":
    main()
