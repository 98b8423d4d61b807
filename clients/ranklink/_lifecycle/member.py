"""Builds the parts of a rank that has joined a job."""

from ranklink._async.background import Background
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.create_or_reuse import Creator
from ranklink._channels.default_channels import DefaultChannels
from ranklink._channels.destroy import Destroyer
from ranklink._channels.handshake import Handshakes
from ranklink._channels.publish import Publisher
from ranklink._channels.region_table import RegionTable
from ranklink._config.options import Options
from ranklink._daemon.connection import Daemon
from ranklink._daemon.session import Session
from ranklink._device.stager import Stager
from ranklink._diagnosis.entry_log import EntryLog
from ranklink._diagnosis.first_cause import FailedCalls
from ranklink._diagnosis.page import Page
from ranklink._diagnosis.timeouts import Timeouts
from ranklink._lifecycle.dispatcher import Dispatcher
from ranklink._lifecycle.restore import Restorer
from ranklink._lifecycle.rounds import Rounds
from ranklink._liveness.dead_peers import DeadPeers
from ranklink._liveness.healing import Healer
from ranklink._liveness.local_processes import LocalProcesses
from ranklink._liveness.silent_connections import SilentConnections
from ranklink._state.completions import Completions
from ranklink._state.group_table import GroupTable
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.v1.job_pb2 import JoinResponse


class Member:
    """It has no state or behaviour of its own. Each part alone writes the state that it owns."""

    def __init__(
        self, options: Options, daemon: Daemon, background: Background, joined: JoinResponse
    ) -> None:
        self.options = options
        self.job = job = Job(
            name=options.job,
            rank=options.rank,
            roster=joined.roster,
            setup_timeout=options.setup_timeout,
            transfer_timeout=options.transfer_timeout,
        )
        self.runtime = runtime = Runtime(job.rank, background)
        self.session = session = Session(job, runtime, daemon, joined.lease)
        self.groups = groups = GroupTable()
        self.completions = Completions()
        self.stager = stager = Stager(job, runtime, options.staging_bytes)

        self.page = page = Page(runtime.worker.recorder)
        self.failures = failures = FailedCalls(job, page)
        self.timeouts = timeouts = Timeouts(job, session)
        self.entry_log = EntryLog(job, options.entry_log)

        self.channels = channels = ChannelTable(runtime)
        self.regions = regions = RegionTable(runtime, stager)
        self.publisher = Publisher(job, runtime, session, regions, stager, page, timeouts, failures)
        self.destroyer = Destroyer(job, runtime, session, channels, page, failures)
        self.creator = Creator(
            runtime,
            session,
            channels,
            self.publisher,
            self.destroyer,
            page,
            timeouts,
            failures,
            options.transport,
        )
        self.default_channels = DefaultChannels(job, runtime, channels, self.creator)
        self.handshakes = handshakes = Handshakes(
            runtime,
            session,
            channels,
            options.drivers,
            must_encrypt=joined.roster.encrypted or options.encrypt,
        )

        processes = LocalProcesses(job)
        self.dead_peers = DeadPeers(job, runtime, session, channels, groups, handshakes, processes)
        self.rounds = Rounds(
            job, runtime, session, page, self.default_channels, self.destroyer, self.dead_peers
        )
        healer = Healer(job, runtime, session, channels, page, handshakes, self.dead_peers)
        self.dispatcher = Dispatcher(
            job,
            runtime,
            session,
            channels,
            groups,
            self.completions,
            handshakes,
            processes,
            self.dead_peers,
            healer,
            SilentConnections(runtime, session, channels, page, self.dead_peers, healer),
            Restorer(options, job, runtime, session, channels),
        )
