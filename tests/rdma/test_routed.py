"""RoCE between two subnets with no rank table, and the command that qualifies a NIC."""

import json
from contextlib import redirect_stderr, redirect_stdout
from tempfile import TemporaryFile
from unittest import mock

import pytest

from ranklink.cli.bench.settings import OPERATIONS
from ranklink.cli.main import main
from tests.tools.daemons import eventually
from tests.tools.inside import exchange
from tests.tools.rail_tables import note_of, paths_of


def qualify():
    """The RDMA guide's command, cut short."""
    command = "ranklink bench --transport rdma --operation all --size 300K --seconds 0.001 --json"
    with TemporaryFile("w+") as out, redirect_stdout(out), redirect_stderr(out):
        with mock.patch("sys.argv", command.split()):
            status = main()
        out.seek(0)
        return status, out.read()


def test_rdma_crosses_a_router_and_spares_the_devices_that_a_daemon_leaves_out(
    launch, routed_nodes, router
):
    def rank(group):
        exchange(channel := group.create_channel(1 - group.rank, "t"), nbytes=1 << 20)
        return channel.transport, note_of(channel), paths_of(channel)[0][0]

    before = router.forwarded()
    assert launch(rank, on=routed_nodes) == [("rdma", "", each) for each in router.addresses]
    assert router.forwarded() - before > 1 << 20
    assert [nic["device"] for nic in routed_nodes[0].status()["nics"]] == ["rxe8"]


@pytest.mark.soak
def test_a_wrong_guess_is_lost_at_once_and_not_tried_again(launch, routed_nodes, router):
    def rank(group):
        exchange(first := group.create_channel(1 - group.rank, "t"))
        eventually(lambda: "to TCP" in note_of(first))
        exchange(second := group.create_channel(1 - group.rank, "u"))
        return second.transport, "cannot reach 10.81" in note_of(second)

    with router.closed():
        # With this time-out, only the check can give up.
        assert launch(rank, on=routed_nodes, RANKLINK_RDMA_TIMEOUT=31) == [("tcp", True)] * 2


@pytest.mark.soak
def test_bench_passes_only_if_the_nics_carry_the_data(launch, routed_nodes, router):
    (status, out), (other, _) = launch(qualify, on=routed_nodes)
    assert (status, other) == (0, 0)
    found = [(each["nics"], each["operation"]) for each in json.loads(out)["results"]]
    assert found == [(["rxe8"], operation) for operation in OPERATIONS]
    with router.closed():
        results = launch(qualify, on=routed_nodes)
    assert [status for status, _ in results] == [1, 1]
    assert "cannot reach 10.81" in results[0][1] + results[1][1]
