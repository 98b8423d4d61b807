"""Asking a daemon's probes."""

import http.client
from contextlib import closing

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from tests.tools.daemons import PATIENCE, free_port


class Probes:
    """Two free ports, and the flags that serve the probes on them."""

    def __init__(self):
        self.http_port = self.grpc_port = free_port()
        while self.grpc_port == self.http_port:
            self.grpc_port = free_port()
        self.flags = f"--metrics=127.0.0.1:{self.http_port}", f"--health=127.0.0.1:{self.grpc_port}"

    def get(self, path, method="GET", timeout=PATIENCE):
        with closing(http.client.HTTPConnection("127.0.0.1", self.http_port, timeout)) as client:
            client.request(method, path)
            response = client.getresponse()
            return response.status, response.read().decode()

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def value(self, name, **labels):
        """The sum of the series that have those labels."""
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"ranklink_{name}" and labels.items() <= sample.labels.items()
        )

    def grpc(self):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}", options)


def check(channel, service="", timeout=PATIENCE):
    answer = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=timeout)
    return HealthCheckResponse.ServingStatus.Name(answer.status)


def watch(channel, service=""):
    answers = HealthStub(channel).Watch(HealthCheckRequest(service=service), timeout=PATIENCE)
    return (HealthCheckResponse.ServingStatus.Name(answer.status) for answer in answers)
