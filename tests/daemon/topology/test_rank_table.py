import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklink.errors import InvalidArgument, Unavailable
from ranklinkd.topology import Device, RankTable, Server, read_table
from tests.tools.documents import ABSENT, edit

seeded = settings(derandomize=True, database=None, deadline=None)

TABLE = {
    "version": "1.0",
    "status": "completed",
    "server_count": "2",
    "server_list": [
        {
            "server_id": "north",
            "device": [
                {"rank_id": "3", "device_id": "1", "device_ip": "198.51.100.3"},
                {"rank_id": "1", "device_id": "0", "device_ip": "198.51.100.3"},
            ],
        },
        {
            "server_id": "south",
            "host_ip": "192.0.2.2",
            "device": [
                {"rank_id": "0", "device_id": "6", "device_ip": "2001:db8::a,2001:db8::b"},
                {"rank_id": "2", "device_id": "7", "device_port": "17000", "host_port": "17001"},
            ],
        },
    ],
}
PARSED = RankTable(
    "1.0",
    (
        Server("north", None, (Device(1, 0, ("198.51.100.3",)), Device(3, 1, ("198.51.100.3",)))),
        Server(
            "south",
            "192.0.2.2",
            (Device(0, 6, ("2001:db8::a", "2001:db8::b")), Device(2, 7, (), 17000, 17001)),
        ),
    ),
)
TEXT = json.dumps(TABLE, indent=1)
NORTH, SOUTH = "server_list[0]", "server_list[1]"
RANK_3, RANK_0, RANK_2 = f"{NORTH}.device[0]", f"{SOUTH}.device[0]", f"{SOUTH}.device[1]"


def edited(changes):
    return edit(TABLE, changes)


def table_of(servers):
    return json.dumps({"version": "1.0", "status": "completed", "server_list": servers}).encode()


def refusal(data):
    with pytest.raises(InvalidArgument) as caught:
        read_table(data)
    return str(caught.value)


def test_reads_a_table():
    table = read_table(TEXT.encode())
    assert table == PARSED
    assert (table.format, table.world_size) == ("1.0", 4)
    assert [server.ranks for server in table.servers] == [(1, 3), (0, 2)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        table.servers = ()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "// 两台服务器\n" + TEXT.replace('"device":', '/* eight more soon */ "device":'),
        TEXT.replace("}\n", "},\n").replace("]\n", "],\n"),
        TEXT.replace('"host_ip"', '" Host_IP "').replace('"version"', '"VERSION"'),
        json.dumps(TABLE, sort_keys=True),
    ],
    ids=["windows", "comments", "trailing commas", "untidy keys", "key order"],
)
def test_layout_does_not_matter(text):
    assert read_table(text.encode()) == PARSED


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("version", 1.0),
        ("version", 1),
        ("version", " 1.0 "),
        ("status", " Completed"),
        ("server_count", 2),
        ("server_count", ABSENT),
        ("server_group_list", "an unknown key"),
        (f"{NORTH}.server_id", "north "),
        (f"{NORTH}.host_ip", ""),
        (f"{NORTH}.host_nic_ip", "reserve"),
        (f"{SOUTH}.host_ip", " 192.0.2.2"),
        (f"{RANK_3}.rank_id", 3),
        (f"{RANK_3}.rank_id", 3.0),
        (f"{RANK_3}.rank_id", " 03 "),
        (f"{RANK_3}.device_port", None),
        (f"{RANK_0}.device_ip", "2001:DB8:0::A , 2001:db8::b,"),
        (f"{RANK_2}.device_ip", ""),
        (f"{RANK_2}.device_port", 17000),
    ],
)
def test_spelling_does_not_matter(path, value):
    assert read_table(edited({path: value})) == PARSED


@pytest.mark.parametrize(
    "changes",
    [
        {f"{NORTH}.server_id": "east"},
        {f"{NORTH}.host_ip": "192.0.2.1"},
        {f"{RANK_3}.device_id": "2"},
        {f"{RANK_3}.device_ip": "198.51.100.4"},
        {f"{RANK_2}.device_port": "17002"},
        {f"{RANK_2}.host_port": ABSENT},
        {f"{RANK_3}.rank_id": "2", f"{RANK_2}.rank_id": "3"},
    ],
)
def test_the_digest_follows_the_meaning(changes):
    assert read_table(edited(changes)).digest != PARSED.digest


def test_the_digest_is_the_same_in_every_release():
    assert PARSED.digest == "4eff0d8de01372089d5865d98f62c67eb641cd7e07f8472ceba2f5919bfeeddf"


@pytest.mark.parametrize(
    ("changes", "root"),
    [
        ({f"{SOUTH}.server_id": "192.0.2.9"}, "192.0.2.2"),
        ({f"{SOUTH}.server_id": "2001:DB8::9", f"{SOUTH}.host_ip": ABSENT}, "2001:db8::9"),
        ({f"{NORTH}.host_ip": "192.0.2.1", f"{SOUTH}.host_ip": ABSENT}, None),
        ({f"{SOUTH}.server_id": 7, f"{SOUTH}.host_ip": ABSENT}, None),
        ({f"{SOUTH}.server_id": "主节点", f"{SOUTH}.host_ip": ABSENT}, None),
    ],
)
def test_the_root_is_the_host_of_rank_0(changes, root):
    assert read_table(edited(changes)).root_host == root


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("version", "1.1", "'1.0' or '1.2' with a server_list"),
        ("version", "1.3", "'1.0', '1.1', '1.2' or '2.0'"),
        ("version", True, "'1.0', '1.1', '1.2' or '2.0'"),
        ("status", "failed", "'completed'"),
        ("server_count", 3, "2, the length of server_list"),
        ("server_list", [], "at least one entry"),
        (NORTH, "north", "a JSON object"),
        (f"{NORTH}.device", {}, "a list"),
        (f"{NORTH}.server_id", "", "1 to 64 bytes"),
        (f"{NORTH}.server_id", "节" * 22, "1 to 64 bytes"),
        (f"{SOUTH}.server_id", "north", f"{NORTH} has it too"),
        (f"{SOUTH}.host_ip", "south.example", "an IPv4 or IPv6 address"),
        (f"{RANK_3}.rank_id", "3abc", "a whole number"),
        (f"{RANK_3}.rank_id", "0_3", "a whole number"),
        (f"{RANK_3}.rank_id", 2.5, "a whole number"),
        (f"{RANK_3}.rank_id", True, "a whole number"),
        (f"{RANK_3}.rank_id", -1, "a whole number"),
        (f"{RANK_3}.rank_id", 4, "ranks 0 to 3 once, but rank 3 is missing"),
        (f"{RANK_2}.rank_id", 3, f"rank 2 is missing and {RANK_3} has 3 too"),
        (f"{RANK_3}.device_ip", "198.51.*.3", "an IPv4 or IPv6 address"),
        (f"{RANK_3}.device_ip", 7, "an IPv4 or IPv6 address"),
        (f"{RANK_2}.device_ip", "198.51.100.3", f"{RANK_3} has it too"),
        (f"{RANK_2}.device_port", "0", "from 1 to 65535"),
        (f"{RANK_2}.host_port", 65536, "from 1 to 65535"),
    ],
)
def test_a_wrong_value_is_named_with_its_path(path, value, expected):
    message = refusal(edited({path: value}))
    assert f"{path} is {value!r}; expected " in message
    assert expected in message


@pytest.mark.parametrize(
    "path", ["version", "status", "server_list", f"{SOUTH}.server_id", f"{RANK_2}.rank_id"]
)
def test_a_missing_key_is_named_with_its_path(path):
    assert f": {path} is missing; expected " in refusal(edited({path: ABSENT}))


def test_an_address_on_two_servers_is_found_in_any_spelling():
    assert "has it too" in refusal(edited({f"{RANK_3}.device_ip": "2001:DB8:0:0::B"}))


def test_two_spellings_of_a_key_must_agree():
    assert "one spelling of the key 'rank_id'" in refusal(edited({f"{RANK_3}.Rank_ID": "0"}))


@pytest.mark.parametrize(
    "data", [b'{"status": "initializing"}', edited({"status": "INITIALIZING"})]
)
def test_an_unfinished_table_is_unavailable(data):
    with pytest.raises(Unavailable, match="initializing"):
        read_table(data)


@pytest.mark.parametrize(
    ("document", "fault"),
    [
        ({"version": "1.0", "server_group_list": []}, "server_group_list marks this as a MindIE"),
        ({"version": "1.2", "prefill_device_list": []}, "vllm-ascend"),
        ({"kind": "ConfigMap", "data": {"hccl.json": "{}"}}, r"jsonpath='{.data.hccl\.json}'"),
        ([1], "the top level is [1]; expected a JSON object"),
    ],
)
def test_other_kinds_of_file_are_recognised(document, fault):
    assert fault in refusal(json.dumps(document).encode())


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b" \n", "it is empty"),
        (b'{\n"a": 1\n"b": 2}', "line 3, column 1, near '\"b\": 2}': expected comma or '}'"),
        ('{"节节节节": 1,\r\n"b": [}'.encode(), "line 2, column 7"),
        (b'{\n"a": "b', "line 2, column 6"),
        (b"{}\n\n]", "line 3, column 1, near ']': expected nothing after the table"),
        (b'\xef\xbb\xbf{\n"\xe9": 1}', "line 2 has the byte 0xe9"),
        (b'{"a": "\\U99999999"}', "escape"),
        pytest.param(b"[" * 100_000, "nesting", id="deep"),
        pytest.param(b'{"version": 0x' + b"f" * 5000 + b"}", "a huge number", id="huge number"),
    ],
)
def test_bad_text_is_located(data, fault):
    assert fault in refusal(data)


def test_a_huge_value_gives_a_short_message():
    assert len(refusal(edited({f"{RANK_3}.rank_id": ["x" * 1000] * 1000}))) < 1000


def test_the_size_limit_comes_before_parsing():
    assert "expected at most 256 MiB" in refusal(bytes((256 << 20) + 1))


def test_a_large_table():
    servers = [
        {
            "server_id": f"node-{server}",
            "device": [
                {"rank_id": server * 8 + i, "device_id": i, "device_ip": f"fd00::{server}:{i}"}
                for i in range(8)
            ],
        }
        for server in range(1024)
    ]
    table = read_table(table_of(servers))
    assert (table.world_size, table.servers[-1].ranks) == (8192, tuple(range(8184, 8192)))


@seeded
@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.data())
def test_ranks_may_come_in_any_order(server_of_rank, data):
    def read(order):
        devices = {}
        for rank in order:
            devices.setdefault(server_of_rank[rank], []).append({"rank_id": rank, "device_id": 0})
        return read_table(table_of([{"server_id": i, "device": d} for i, d in devices.items()]))

    ranks = range(len(server_of_rank))
    table = read(data.draw(st.permutations(ranks)))
    found = {rank: int(server.id) for server in table.servers for rank in server.ranks}
    assert found == dict(enumerate(server_of_rank))
    assert table.digest == read(ranks).digest


def assert_sound_or_refused(data):
    try:
        table = read_table(data)
    except InvalidArgument as error:
        message = str(error)
    else:
        ranks = sorted(rank for server in table.servers for rank in server.ranks)
        assert ranks == list(range(table.world_size))
        return
    assert message.encode().startswith(b"rank table: ")


@seeded
@given(
    st.sampled_from(
        ["version", "status", "server_count", "server_list", NORTH, RANK_0]
        + [f"{SOUTH}.{key}" for key in ("server_id", "host_ip", "device")]
        + [f"{RANK_2}.{key}" for key in ("rank_id", "device_id", "device_ip", "host_port")]
    ),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner),
        max_leaves=3,
    ),
)
def test_any_value_anywhere_is_sound_or_refused(path, value):
    assert_sound_or_refused(edited({path: value}))


@seeded
@given(st.integers(0, len(TEXT)), st.integers(0, 8), st.binary(max_size=4))
def test_any_damage_is_sound_or_refused(start, length, patch):
    assert_sound_or_refused(TEXT[:start].encode() + patch + TEXT[start + length :].encode())
