import asyncio
import time

from ranklinkd.edges.runtime.scheduler import Scheduler


async def test_owners_take_turns_however_many_queues_each_has():
    taken = []

    def work(name, steps):
        for _ in range(steps):
            taken.append(name)
            # Longer than a slice.
            time.sleep(0.001)
            yield
        return name

    scheduler = Scheduler()
    flood = [scheduler.start("greedy", queue, work("greedy", 100)) for queue in range(50)]
    first, second = (scheduler.start("modest", 0, work(name, 2)) for name in ("first", "second"))
    assert await second == "second"
    assert first.done()
    assert taken.count("greedy") < 10
    assert [name for name in taken if name != "greedy"] == ["first"] * 2 + ["second"] * 2
    for future in flood:
        future.cancel()
    before = len(taken)
    await asyncio.sleep(0.01)
    assert len(taken) == before
