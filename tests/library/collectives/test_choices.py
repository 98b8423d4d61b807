"""Naming algorithms, selecting them, and `ranklink explain`."""

import json
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ranklink
from ranklink.cli.main import main
from ranklink.collectives import preferences, selection
from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout
from ranklink.collectives.schedule import Call, Operation
from tests.tools.documents import TABLES
from tests.tools.inside import raises
from tests.tools.reference import PRIME, check

ALGORITHMS = st.sampled_from(Algorithm)


def chosen(operation, nbytes, servers, ranks, setting=""):
    layout = Layout((0, rank // ranks) for rank in range(servers * ranks))
    preference = preferences.from_setting("HCCL_ALGO", setting).get(
        operation, preferences.Preference()
    )
    return str(selection.select(Call(Operation(operation), nbytes), layout, preference).choice)


@given(st.builds(Choice, ALGORITHMS, ALGORITHMS, ALGORITHMS))
def test_a_choice_parses_back(choice):
    assert Choice.parse(str(choice)) == Choice.from_code(choice.code) == choice


@pytest.mark.parametrize("text", ["8-5-2", "NP_MESH-NHR-ring", " 2 - nhr - 2 "])
def test_hccl_s_forms_of_a_choice(text):
    assert str(Choice.parse(text)) == "MESH-NHR-RING"


@pytest.mark.parametrize(
    ("operation", "nbytes", "servers", "ranks", "expected"),
    [
        ("all_reduce", 8, 1, 2, "MESH-NA-NA"),
        ("all_reduce", 8, 1, 8, "MESH-NA-NA"),
        ("all_reduce", 8, 8, 17, "NHR-NHR-NA"),
        ("all_reduce", 64 << 20, 3, 8, "MESH-RING-NA"),
        ("all_gather", 64 << 20, 4, 8, "MESH-NHR-NA"),
        ("all_to_all", 1 << 20, 4, 8, "MESH-PAIRWISE-NA"),
        ("barrier", 0, 4, 1, "NA-NB-NA"),
    ],
)
def test_the_rules(operation, nbytes, servers, ranks, expected):
    assert chosen(operation, nbytes, servers, ranks) == expected


@pytest.mark.parametrize(
    ("setting", "all_reduce", "all_gather"),
    [
        ("level0:NA;level1:H-D_R", "HD", "HD"),
        ("allreduce=level0:NA;level1:ring/allgather=level0:NA;level1:NB", "RING", "NB"),
        (" All_Reduce = nb / ring /send=level1:ring", "NB", "RING"),
        ("level1:pairwise", "NHR", "NHR"),
    ],
)
def test_a_setting_overrides_the_rules_where_it_suits(setting, all_reduce, all_gather):
    assert chosen("all_reduce", 1 << 30, 4, 8, setting) == f"MESH-{all_reduce}-NA"
    assert chosen("all_gather", 1 << 30, 4, 8, setting) == f"MESH-{all_gather}-NA"


@pytest.mark.parametrize("text", ["tree", "level1:ring;level1:nb", "sum=ring", "9-9-9", "a=b=c"])
def test_a_bad_setting_is_named(text):
    with raises(ranklink.InvalidArgument, "RANKLINK_ALGO", repr(text), "nhr_v1"):
        preferences.from_setting("RANKLINK_ALGO", text)


@given(st.lists(st.sampled_from([*"-/=:; 058x\0é²\udc80", "level1", "ring", "alltoallv"])))
def test_any_setting_is_read_or_refused(words):
    with suppress(ranklink.InvalidArgument):
        assert set(preferences.from_setting("HCCL_ALGO", "".join(words))) <= set(Operation)


def test_our_variable_wins_over_hccl_s_in_a_running_job(launch):
    def rank(group):
        group.all_reduce(np.ones(5), algorithm="nb" if group.rank else None)
        with raises(ranklink.Mismatch, "rank 0 has HD-NA-NA and rank 1 has NB-NA-NA"):
            group.broadcast(np.ones(5), 0, algorithm="nb" if group.rank else None)

    launch(rank, HCCL_ALGO="level0:H-D_R", RANKLINK_ALGO="all_reduce=nb")


def test_a_table_s_pods_are_the_third_level(start_nodes, launch, scratch):
    def rank(group):
        for operation in Operation:
            check(group, operation, PRIME, 2)
        with raises(ranklink.Mismatch, "has MESH-RING-RING"):
            group.all_reduce(np.ones(PRIME), algorithm=None if group.rank else "hd-hd-hd")

    table = json.loads((TABLES / "super_pods.json").read_text())
    for number, server in enumerate(table["server_list"]):
        server["host_ip"] = f"127.0.0.{number + 2}"
        kept = ("rank_id", "device_id", "super_device_id")
        server["device"] = [
            {key: device[key] for key in kept} | {"device_ip": server["host_ip"]}
            for device in server["device"]
        ]
    (scratch / "pods.json").write_text(json.dumps(table))
    ash, birch, cedar = start_nodes(3)
    launch(rank, 4, on=[ash, ash, birch, cedar], RANK_TABLE_FILE=scratch / "pods.json")


@pytest.fixture
def explain(monkeypatch, capsys):
    """Gives the exit status and the output, without the cost of a new interpreter."""

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["ranklink", "explain", *arguments.split()])
        with pytest.raises(SystemExit) as ended:
            sys.exit(main())
        printed = capsys.readouterr()
        return ended.value.code, printed.err if ended.value.code else printed.out

    return run


def test_explain_gives_each_level_s_steps_and_bytes(explain):
    _, text = explain("AllReduce --bytes=64M --ranks=64 --servers=8 --pods=2")
    lines = text.splitlines()
    assert lines[0] == "all_reduce on 64 ranks, 8 servers, 2 pods: MESH-NHR-RING"
    assert [line[16:].split()[:5] for line in lines[3:6]] == [
        ["8", "MESH", "2", "112", "MiB"],
        ["4", "NHR", "4", "12", "MiB"],
        ["2", "RING", "2", "2", "MiB"],
    ]
    assert "shared_memory: the ranks of a server" in lines[3]


@pytest.mark.parametrize("operation", ["all_gather", "scatter"])
def test_explain_takes_a_large_job(explain, operation):
    _, text = explain(f"{operation} --bytes=1K --ranks=8192 --servers=1024 --json")
    levels = json.loads(text)["levels"]
    assert [level["steps"] for level in levels] == [1, 10]
    assert sum(level["bytes"] for level in levels) == 8191 << 10


@pytest.mark.parametrize(
    ("arguments", "imposed", "steps"),
    [
        ("all_gather --algorithm ahc", "AHC", 5),
        ("all_gather --algorithm pipeline", "MESH", 2),
        ("barrier --algorithm ring", "RING", 63),
    ],
)
def test_explain_shows_what_one_level_imposes_on_another(explain, arguments, imposed, steps):
    _, text = explain(f"{arguments} --bytes=1K --ranks=64 --servers=2 --json")
    inner, outer = json.loads(text)["levels"]
    assert (inner["algorithm"], inner["rule"], inner["steps"]) == (imposed, "imposed", steps)
    assert outer["rule"] == "asked_for"


def test_explain_reads_a_rank_table(daemon):
    table = TABLES / "super_pods.json"
    report = daemon.report("explain", "barrier", "--rank-table", table, "--algorithm", "ring")
    assert (report["ranks"], report["choice"]) == (4, "NB-NB-RING")
    assert [level["members"] for level in report["levels"]] == [2, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("all_reduce --ranks 4", "such as --bytes 64M"),
        ("all_reduce --ranks 0 --bytes 1", "--ranks is 0"),
        ("all_reduce --ranks 4 --servers 5 --bytes 1", "--servers is 5"),
        ("all_reduce --ranks 4 --bytes 1 --algorithm star", "one of ring"),
        ("all_gather --ranks 4096 --servers 512 --bytes 1 --algorithm ahc", "1 to 2048"),
        ("all_reduce --ranks 4 --bytes 1.5G", "'1.5G' is not a size; expected a whole number"),
        ("all_sum --ranks 4", "'all_sum'"),
    ],
)
def test_explain_refuses_bad_arguments(explain, arguments, words):
    status, text = explain(arguments)
    assert (status, words in text) == (2, True), text
