import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklinkd.addresses import canonical_ip, join_host_port, split_host_port

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("192.0.2.1", ("192.0.2.1", None)),
        (" 192.0.2.1 : 80 ", ("192.0.2.1", 80)),
        ("localhost:0", ("localhost", 0)),
        ("Node-1.Example.org.:65535", ("node-1.example.org.", 65535)),
        ("job_worker_0", ("job_worker_0", None)),
        ("::", ("::", None)),
        ("::1", ("::1", None)),
        ("FD00:0::2", ("fd00::2", None)),
        ("fd00::2:a", ("fd00::2:a", None)),
        ("1:2:3:4:5:6:7:8", ("1:2:3:4:5:6:7:8", None)),
        ("[fd00::2:8080]", ("fd00::2:8080", None)),
        ("[0:0:0:0:0:0:0:1]:16600", ("::1", 16600)),
        ("fe80::1%eth0", ("fe80::1%eth0", None)),
        ("[FE80::1%Eth0.5]:80", ("fe80::1%Eth0.5", 80)),
        ("[::ffff:192.0.2.1]:80", ("192.0.2.1", 80)),
    ],
)
def test_splits_and_normalises(text, expected):
    assert split_host_port(text) == expected


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("::1:16600", "[::1]:16600"),
        (":::16600", "[::]:16600"),
        ("fd00::2:8080", "[fd00::2]:8080"),
        ("fd00::2:8080", "[fd00::2:8080]"),
        ("fe80::1%eth0:80", "[fe80::1%eth0]:80"),
        ("1:2:3:4:5:6:7:8:80", "[1:2:3:4:5:6:7:8]:80"),
    ],
)
def test_an_ambiguous_ipv6_text_is_refused_with_its_fix(text, fix):
    with pytest.raises(ValueError, match=f"ambiguous.*{re.escape(fix)}"):
        split_host_port(text)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "host is missing"),
        (":80", "host is missing"),
        ("node:", "port ''"),
        ("node:http", "port 'http'"),
        ("node:65536", "port '65536'"),
        ("node:-1", "port '-1'"),
        ("node:\N{ARABIC-INDIC DIGIT ONE}", "port"),
        ("tcp://node:80", "is not HOST"),
        ("192.0.2.256", "not an IP address or a host name"),
        ("192.0.2.010", "not an IP address or a host name"),
        ("127.1", "not an IP address or a host name"),
        ("16600", "not an IP address or a host name"),
        ("two words", "not an IP address or a host name"),
        ("a." * 127 + "a", "not an IP address or a host name"),
        ("[::1", "is not [IPV6]"),
        ("[::1]80", "is not [IPV6]"),
        ("[192.0.2.1]:80", "is not [IPV6]"),
        ("[fe80::1%a b]", "is not [IPV6]"),
    ],
)
def test_malformed_text_is_refused(text, fault):
    with pytest.raises(ValueError, match=re.escape(fault)):
        split_host_port(text)


@seeded
@given(st.ip_addresses(), st.integers(0, 65535))
def test_join_and_split_round_trip(address, port):
    host = canonical_ip(address.exploded)
    assert split_host_port(join_host_port(host, port)) == (host, port)


@seeded
@given(st.text("01af:.[]% ", max_size=12) | st.text(max_size=12))
def test_any_text_is_refused_or_reads_back_the_same(text):
    host = None
    with contextlib.suppress(ValueError):
        host, _ = split_host_port(text)
    assert host is None or split_host_port(join_host_port(host, 1)) == (host, 1)
