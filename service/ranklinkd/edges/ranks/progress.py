"""Answers CheckProgress from ranks' pages. It runs for every job, so it reads little."""

from ranklinkd.core.records.effects import CheckProgress
from ranklinkd.core.records.events import ProgressChecked
from ranklinkd.edges.ranks.attach import Attach
from ranklinkd.edges.runtime.runner import Runner


def serve(runner: Runner, attach: Attach) -> None:
    def check(request: CheckProgress) -> None:
        sessions = request.sessions.items()
        seen = {rank: found for rank, session in sessions if (found := attach.progress(session))}
        runner.submit(ProgressChecked(request.generation, seen))

    runner.on(CheckProgress, check)
