"""Responses that can be large. They are built in steps, and count against the user's memory."""

from collections.abc import Iterable
from dataclasses import replace

from ranklink.v1 import channel_pb2 as pb
from ranklink.v1 import job_pb2, types_pb2
from ranklinkd.core.records.reports import ChannelReport, Created, Joined, PairReport, Voted
from ranklinkd.core.work import Steps, chunks
from ranklinkd.edges.rpc.calls import Call
from ranklinkd.wire import codec, pieces, rosters

Answer = Steps[list[bytes]]

_CHANNELS_PER_STEP = 16
# The fields of a map's entry.
_KEY, _VALUE = 1, 2


def charge(call: Call, made: list[bytes]) -> list[bytes]:
    # Twice the size, since gRPC makes a copy to send.
    call.hold(2 * pieces.size(made))
    return made


def joined(outcome: Joined) -> Answer:
    """Not charged to the user: the rank is in the job by now, so it cannot be refused."""
    head = job_pb2.JoinResponse(lease=outcome.lease, lease_ttl=outcome.lease_ttl)
    roster = yield from rosters.pack(outcome.roster)
    return [head.SerializeToString(), *pieces.enclose(head.ROSTER_FIELD_NUMBER, roster)]


def voted(outcome: Voted) -> Answer:
    """Not charged either, since the decision stands."""
    made = yield from codec.pack(job_pb2.VoteResponse, replace(outcome, roster=None))
    if outcome.roster:
        roster = yield from rosters.pack(outcome.roster)
        made += pieces.enclose(job_pb2.VoteResponse.ROSTER_FIELD_NUMBER, roster)
    return made


def created(call: Call, batch: list[Created]) -> Answer:
    made = []
    for chunk in chunks(batch, _CHANNELS_PER_STEP):
        if all(codec.is_short(channel) for channel, _ in chunk):
            response = pb.CreateChannelsResponse()
            for channel, reused in chunk:
                response.channels.add(channel=codec.encode(channel), reused=reused)
            made += charge(call, [response.SerializeToString()])
        else:
            for each in chunk:
                made += charge(call, (yield from _long_created(each)))
        yield
    return made


def _long_created(created: Created) -> Answer:
    packed = yield from codec.pack(types_pb2.Channel, created.channel)
    item = pieces.enclose(pb.CreatedChannel.CHANNEL_FIELD_NUMBER, packed)
    item.append(pb.CreatedChannel(reused=created.reused).SerializeToString())
    return pieces.enclose(pb.CreateChannelsResponse.CHANNELS_FIELD_NUMBER, item)


def channels(call: Call, reports: Iterable[Steps[ChannelReport]]) -> Answer:
    """A ListChannelsResponse, or an EngineChannels, which has the same field."""
    made = []
    for report in reports:
        packed = yield from codec.pack(types_pb2.Channel, (yield from report))
        made += charge(call, pieces.enclose(pb.ListChannelsResponse.CHANNELS_FIELD_NUMBER, packed))
        yield
    return made


def pairs(call: Call, reports: Iterable[PairReport]) -> Answer:
    made = []
    for pair in reports:
        entries = []
        for engine, ends in pair.channels.items():
            if listed := (yield from channels(call, ends)):
                entry = pieces.enclose(_KEY, [engine.encode()]) + pieces.enclose(_VALUE, listed)
                entries += pieces.enclose(pb.EndpointPair.CHANNELS_FIELD_NUMBER, entry)
        if entries:
            local, remote = (
                types_pb2.Endpoint(**codec.encode(e)) for e in (pair.local, pair.remote)
            )
            head = pb.EndpointPair(peer=pair.peer, local=local, remote=remote)
            item = [head.SerializeToString(), *entries]
            made += pieces.enclose(pb.ListEndpointPairsResponse.PAIRS_FIELD_NUMBER, item)
        yield
    return made
