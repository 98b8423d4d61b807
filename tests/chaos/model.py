"""Draws random traffic, and works out what each call must give.

Every rank makes its calls in the order of one list, so blocking calls cannot deadlock.
"""

from dataclasses import dataclass, field
from itertools import count

import numpy as np

from tests.chaos.calls import Call, Handle, Style
from tests.tools.inside import pattern

TAGS = 3
SLOTS = 2
_POOL = pattern(40 << 20)
# Around the limits of an eager message, a ring and a direct copy, with their weights.
_SIZES = {0: 1, 8: 20, 4 << 10: 20, 64 << 10: 8, 256 << 10: 5, 1 << 20: 2, 8 << 20: 0.2}
_MAX_SUBGROUPS = _MAX_CHANNELS = 4
_COLLECTIVES = (
    *("barrier", "all_reduce", "reduce", "broadcast", "all_gather"),
    *("reduce_scatter", "gather", "scatter", "all_to_all"),
)


@dataclass
class Step:
    call: Call
    needs: frozenset[int]
    """The ranks whose end may fail it."""
    writes: dict[int, np.ndarray] = field(default_factory=dict)
    """What it leaves in its arguments, by position. The others must not change."""
    returns: object = None


@dataclass
class Channel:
    name: str
    memory: dict[int, np.ndarray]
    """What each end's region holds."""


class Model:
    def __init__(self, random, size, async_ranks):
        self.random = random
        self.live = list(range(size))
        self.groups = {"job": list(range(size))}
        self.channels = []
        self._async_ranks = async_ranks
        self._numbers = count()
        self._written = {}
        self._any_source = True

    def name(self, kind):
        return f"{kind}{next(self._numbers)}"

    def size(self):
        (near,) = self.random.choices([*_SIZES], [*_SIZES.values()])
        return self.random.choice([near, near + 1, self.random.randint(0, near)])

    def data(self, nbytes):
        start = self.random.randrange(max(len(_POOL) - nbytes, 1))
        return np.resize(_POOL[start : start + nbytes], nbytes)

    def forget(self, rank):
        self.live.remove(rank)
        self.channels = [each for each in self.channels if rank not in each.memory]

    def regroup(self, ranks):
        """The subgroups end, and the channels among survivors stay."""
        self.live, self.groups = list(ranks), {"job": list(ranks)}

    def traffic(self, any_source=True):
        """It ends with a call at every rank, and a look at each region that was written."""
        self._any_source = any_source
        kinds = {
            self._group_message: 8,
            self._collective: 4,
            self._channel_message: 3,
            self._access: 8,
            self._batch: 1,
            self._new_channel: 1,
            self._new_subgroup: 1,
        }
        steps = []
        for kind in self.random.choices([*kinds], [*kinds.values()], k=self.random.randint(1, 25)):
            steps += kind()
        while self._written:
            steps += self._inspect(*self._written.popitem()[1])
        for src, dst in zip(self.live, self.live[1:] + self.live[:1], strict=True):
            steps += self.message("job", src, dst, 8)
        return steps

    def message(self, group, src, dst, nbytes, tag=0, any_source=False):
        ranks, data, needs = self.groups[group], self.data(nbytes), frozenset((src, dst))
        source = ranks.index(src)
        send = Call(src, group, "send", (data, ranks.index(dst), tag), style=self._style())
        args = np.zeros_like(data), None if any_source else source, tag
        recv = Call(dst, group, "recv", args, style=self._receive_style(dst))
        return [Step(send, needs), Step(recv, needs, {0: data}, source)]

    def collective(self, group, operation, nbytes):
        ranks = self.groups[group]
        root, length = self.random.randrange(len(ranks)), nbytes // 4 // len(ranks)
        shape = len(ranks), len(ranks), length
        inputs = self.data(4 * np.prod(shape)).view(np.int32).reshape(shape)
        total, steps = inputs.sum(0, np.int32), []
        for index, rank in enumerate(ranks):
            whole, part, is_root = inputs[index].copy(), inputs[index, 0].copy(), index == root
            out, room = np.zeros_like(part), np.zeros_like(whole)
            args, result = {
                "barrier": ((), None),
                "all_reduce": ((whole,), total),
                "reduce": ((whole, root), total if is_root else None),
                "broadcast": ((whole, root), inputs[root]),
                "all_gather": ((room, part), inputs[:, 0]),
                "reduce_scatter": ((out, whole), total[index]),
                "gather": ((room, part, root), inputs[:, 0] if is_root else None),
                "scatter": ((out, whole, root), inputs[root, index]),
                "all_to_all": ((room, whole), inputs[:, index]),
            }[operation]
            call = Call(rank, group, operation, args, style=self._style())
            steps.append(Step(call, frozenset(ranks), {} if result is None else {0: result}))
        return steps

    def subgroup(self, ranks):
        name = self.name("group")
        self.groups[name] = ranks
        numbers = [*map(self.groups["job"].index, ranks)]
        calls = [Call(rank, "job", "new_group", (numbers, name), keep=name) for rank in ranks]
        return name, [Step(call, frozenset(ranks)) for call in calls]

    def close(self, group):
        ranks = [rank for rank in self.groups.pop(group) if rank in self.live]
        return [Step(Call(rank, group, "close"), frozenset()) for rank in ranks]

    def tidy(self):
        """Ends some subgroups and channels, for when no operation is in flight."""
        steps = []
        for group in [*self.groups][1:]:
            if self.random.random() < 0.1:
                steps += self.close(group)
        for channel in [each for each in self.channels if self.random.random() < 0.1]:
            self.channels = [each for each in self.channels if each is not channel]
            for rank in channel.memory:
                steps.append(Step(Call(rank, channel.name, "destroy"), frozenset()))
                steps.append(Step(Call(rank, f"{channel.name}.region", "close"), frozenset()))
        return steps

    def impatient_style(self, rank):
        cancels = rank in self._async_ranks and self.random.random() < 0.7
        return Style.CANCELLED if cancels else Style.TIMED_OUT

    def _style(self):
        return self.random.choices([Style.PLAIN, Style.WORK, Style.POLLED], [4, 4, 1])[0]

    def _receive_style(self, rank):
        return self.impatient_style(rank) if self.random.random() < 0.3 else self._style()

    def _group_message(self):
        group, ranks = self.random.choice([*self.groups.items()])
        live = [rank for rank in ranks if rank in self.live]
        if len(live) < 2:
            return []
        src, dst = self.random.sample(live, 2)
        if self._any_source and live == ranks and self.random.random() < 0.2:
            # Each source has its own tag for these, so that the model knows which one matches.
            return self.message(group, src, dst, self.size(), TAGS + src, any_source=True)
        return self.message(group, src, dst, self.size(), self.random.randrange(TAGS))

    def _collective(self):
        group, ranks = self.random.choice([*self.groups.items()])
        if not {*ranks} <= {*self.live}:
            return []
        return self.collective(group, self.random.choice(_COLLECTIVES), self.size())

    def _new_subgroup(self):
        if len(self.groups) > _MAX_SUBGROUPS:
            return []
        members = self.random.randint(1, len(self.live))
        return self.subgroup(self.random.sample(self.live, members))[1]

    def _new_channel(self):
        if len(self.channels) == _MAX_CHANNELS:
            return []
        name, ends, calls = self.name("channel"), self.random.sample(self.live, 2), []
        channel, region = Channel(name, {}), f"{name}.region"
        options = {
            "engine": self.random.choice(["cpu", "cpu", "cpu_ts"]),
            "transport": self.random.choice([None, None, "tcp"]),
            "memory": [Handle(region)],
        }
        for rank, peer in (ends, ends[::-1]):
            memory = channel.memory[rank] = np.zeros(self.size() + 64, np.uint8)
            how, what = self.random.choice([("allocate", len(memory)), ("register", memory.copy())])
            number = self.groups["job"].index(peer)
            calls += [
                Call(rank, "job", how, (what, name), keep=region),
                Call(rank, "job", "create_channel", (number, name), options, keep=name),
                Call(rank, name, "remote", (name,), keep=f"{name}.remote"),
            ]
        self.channels.append(channel)
        return [Step(call, frozenset(ends)) for call in calls]

    def _pick_channel(self):
        """One with the ends in a random order, and the steps that make it if there was none."""
        steps = [] if self.channels else self._new_channel()
        channel = self.random.choice(self.channels)
        return steps, channel, *self.random.sample([*channel.memory], 2)

    def _channel_message(self):
        steps, channel, src, dst = self._pick_channel()
        data, needs = self.data(self.size()), frozenset((src, dst))
        style = self._receive_style(dst)
        send = Call(src, channel.name, "send", (data,), style=self._style())
        recv = Call(dst, channel.name, "recv", (np.zeros_like(data),), style=style)
        return [*steps, Step(send, needs), Step(recv, needs, {0: data})]

    def _access(self):
        """A few puts and gets that overlap, so that their order shows."""
        steps, channel, origin, target = self._pick_channel()
        memory, remote = channel.memory[target], Handle(f"{channel.name}.remote")
        for _ in range(self.random.randint(1, 4)):
            length = min(self.size(), len(memory))
            offset = self.random.choice([0, self.random.randint(0, len(memory) - length)])
            data, span = self.data(length), slice(offset, offset + length)
            method, writes = self.random.choice(["put", "get"]), {}
            if method == "put":
                memory[span] = data
                self._written[channel.name, target] = channel, origin, target
            else:
                writes[0] = memory[span].copy()
            call = Call(origin, channel.name, method, (data, remote, offset), style=self._style())
            steps.append(Step(call, frozenset(channel.memory), writes))
        return steps

    def _batch(self):
        steps, channel, origin, target = self._pick_channel()
        memory, name = channel.memory[target], self.name("batch")
        cuts = np.array(sorted(self.random.sample(range(len(memory)), 16)))
        offsets, lengths = cuts[::2].copy(), cuts[1::2] - cuts[::2]
        local, method = self.data(len(memory)), self.random.choice(["put_batch", "get_batch"])
        after = local.copy()
        source, sink = (after, memory) if method == "put_batch" else (memory, after)
        for offset, length in zip(offsets, lengths, strict=True):
            sink[offset : offset + length] = source[offset : offset + length]
        self._written[channel.name, target] = channel, origin, target
        args = Handle(name), Handle(f"{channel.name}.remote"), offsets, offsets, lengths
        needs = frozenset(channel.memory)
        return [
            *steps,
            Step(Call(origin, "job", "register", (local, name), keep=name), needs),
            Step(Call(origin, channel.name, method, args), needs),
            Step(Call(origin, name, "array"), needs, returns=after),
            Step(Call(origin, name, "close"), needs),
        ]

    def _inspect(self, channel, origin, target):
        slot, needs = self.random.randrange(SLOTS), frozenset(channel.memory)
        style = self.random.choice([Style.PLAIN, self.impatient_style(target)])
        look = Call(target, f"{channel.name}.region", "array")
        return [
            Step(Call(origin, channel.name, "notify", (slot,), style=self._style()), needs),
            Step(Call(target, channel.name, "wait", (slot,), style=style), needs),
            Step(look, needs, returns=channel.memory[target].copy()),
        ]
