"""A client that knows nothing but what reflection tells it."""

import json
import subprocess

import pytest


@pytest.fixture
def grpcurl(daemon):
    def start(*arguments, request=None):
        data = ["-d", json.dumps(request)] if request is not None else []
        command = ["grpcurl", "-plaintext", *data, f"unix://{daemon.run_dir}/api.sock", *arguments]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    return start


def output(process):
    return process.communicate(timeout=60)[0]


def test_reflection_lists_the_services(grpcurl):
    assert {
        *(f"ranklink.v1.{name}Service" for name in ("Job", "Channel", "Topology", "Node")),
        "grpc.health.v1.Health",
    } <= set(output(grpcurl("list")).split())
    assert "SERVING" in output(grpcurl("grpc.health.v1.Health/Check"))


def test_join_create_update_list_and_destroy(grpcurl):
    def calls(method, *requests):
        processes = [grpcurl(f"ranklink.v1.{method}", request=request) for request in requests]
        return [json.loads(output(process)) for process in processes]

    joined = calls(
        "JobService/Join",
        *({"job": "curl", "secret": "s", "rank": rank, "world_size": 2} for rank in range(2)),
    )
    a, b = ({"lease": answer["lease"]} for answer in joined)
    created = calls(
        "ChannelService/CreateChannels",
        a | {"channels": [{"peer": 1, "tag": "weights", "reuse_index": 2}]},
        b | {"channels": [{"peer": 0, "tag": "weights", "reuse_index": 2}]},
    )
    ends = [answer["channels"][0]["channel"] for answer in created]
    assert [(end["name"], end["role"]) for end in ends] == [
        ("weights_0_1_2", "server"),
        ("weights_0_1_2", "client"),
    ]

    region = {"name": "inbox", "nbytes": "4096", "token": "7"}
    update = a | {"updates": [{"channel_id": ends[0]["id"], "add": [region]}]}
    assert calls("ChannelService/UpdateMemory", update) == [{"versions": ["1"]}]
    (listing,) = calls("ChannelService/ListChannels", b)
    assert listing["channels"][0]["remote_regions"] == [region]

    calls("ChannelService/DestroyChannels", b | {"channel_ids": [ends[0]["id"]]})
    assert calls("ChannelService/ListChannels", a, b) == [{}, {}]
    refusal = output(grpcurl("ranklink.v1.ChannelService/UpdateMemory", request=update))
    assert "Code: NotFound" in refusal
    assert '"reason": "STALE"' in refusal
    assert calls("JobService/Renew", a) == [{"lease_ttl": 60}]
    assert calls("JobService/Leave", a, b) == [{}, {}]


def test_the_health_service_lists_every_service(grpcurl):
    names = ["", *(f"ranklink.v1.{name}Service" for name in ("Job", "Channel", "Topology", "Node"))]
    listing = json.loads(output(grpcurl("grpc.health.v1.Health/List")))
    assert listing == {"statuses": {name: {"status": "SERVING"} for name in names}}


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_both_versions_of_reflection_answer_and_describe_themselves(grpcurl, version):
    service = f"grpc.reflection.{version}.ServerReflection"
    answer = output(grpcurl(f"{service}/ServerReflectionInfo", request={"list_services": "*"}))
    assert {"name": service} in json.loads(answer)["list_services_response"]["service"]
