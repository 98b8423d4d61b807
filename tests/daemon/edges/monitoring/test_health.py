import asyncio
from random import Random

from structlog.testing import capture_logs

from ranklinkd.core.context import Config
from ranklinkd.core.node import Node
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.edges.runtime.tasks import Tasks
from ranklinkd.wire import rosters


async def test_an_exception_in_a_callback_is_a_fault():
    loop = asyncio.get_running_loop()
    health = Health(loop.create_future())
    assert (health.problems, health.unready_reasons) == ([], ["the daemon is starting"])
    health.start()
    assert health.unready_reasons == []
    with capture_logs() as lines:
        loop.call_soon({}.pop, "a user's text")
        await asyncio.wait_for(health.changed.wait(), 30)
    assert health.problems == health.unready_reasons == ["a callback raised KeyError"]
    assert [(line["log_level"], line["event"]) for line in lines] == [("error", "unhealthy")]


async def test_a_task_that_dies_stops_the_daemon():
    async def faulty():
        raise KeyError

    runner = Runner(Node(Config("node", (), (1, 2), 10, rosters.size), Random(0)))
    health = Health(runner.stopped)
    Tasks(runner.crash).spawn(faulty())
    await asyncio.wait_for(health.changed.wait(), 30)
    assert health.problems == ["the daemon is stopping"]
    assert isinstance(runner.stopped.exception(), KeyError)
