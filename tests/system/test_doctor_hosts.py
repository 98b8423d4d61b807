"""The faults that take a namespace or another user to make."""

from tests.tools.daemons import cli
from tests.tools.doctor import doctor, faults, said
from tests.tools.network import ip

# The capability lets it read an interpreter in root's home, and opens no socket.
STRANGER = [
    *("setpriv", "--reuid=61234", "--regid=61234", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


def test_doctor_follows_a_cable_and_an_address(network, make_daemon, key_file):
    here, there = hosts = [network.add_host() for _ in range(2)]
    daemons = [
        make_daemon(f"--key-file={key_file}", listen=[host.address], prefix=host.prefix)
        for host in hosts
    ]
    daemon, _ = [each.wait_ready() for each in [each.start(wait=False) for each in daemons]]
    found = doctor(daemon.run_dir, there.address, "nowhere.invalid", "10.78.0.1")
    assert faults(found) == {"peer.unresolved", "peer.unreachable"}
    assert f"eth0 is up: {here.address}, MTU 1500, 10 Gbit/s" in said(found, "nic.ok")
    assert there.address in said(found, "peer.ok")
    here.unplug()
    assert faults(doctor(daemon.run_dir)) == {"nic.down"}
    ip("-n", here.namespace, "address", "flush", "dev", "eth0")
    assert faults(doctor(daemon.run_dir)) == {"nic.address_lost"}


def test_a_low_memlock_limit_is_a_fault_only_with_rdma(daemon, scratch):
    def examine():
        bind = f'mount --bind {scratch} /sys/class && exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", bind, "sh", "prlimit", "--memlock=65536"]
        return doctor(daemon.run_dir, prefix=prefix)

    assert {"rdma.none", "memlock.ok"} <= examine().keys()
    (scratch / "infiniband/mlx5_0").mkdir(parents=True)
    found = examine()
    assert faults(found) == {"memlock.low"}
    assert "64 KiB" in said(found, "memlock.low")
    assert "ibverbs-providers" in said(found, "rdma.unavailable")


def test_a_check_stays_within_allowed_networks(network, make_daemon, key_file):
    here, there = network.add_host(), network.add_host()
    key, fence = f"--key-file={key_file}", f"--allowed-networks={here.address}/32"
    fenced = make_daemon(key, fence, listen=[here.address], prefix=here.prefix).start()
    outside = make_daemon(key, listen=[there.address], prefix=there.prefix).start()
    assert faults(doctor(fenced.run_dir, there.address)) == {"peer.not_allowed"}
    assert faults(doctor(outside.run_dir, here.address)) == {"peer.hung_up"}


def test_what_another_user_is_told(make_daemon, launch, flags):
    def rank(group):
        flags.set("joined")
        flags.wait("seen")

    daemon = make_daemon().start()
    job = launch.start(rank, 1, on=[daemon], job="private-name")
    job.wait_for(flags, "joined")
    text = cli("status", "--run-dir", daemon.run_dir, prefix=STRANGER).stdout
    flags.set("seen")
    job.results()
    assert "(1 job of other users not shown)" in text
    assert "private-name" not in text
    (daemon.run_dir / "attach.sock").chmod(0o600)
    found = doctor(daemon.run_dir, prefix=STRANGER)
    assert faults(found) == {"socket.denied", "daemon.refuses"}
    assert f"chmod 666 {daemon.run_dir}/attach.sock" in said(found, "socket.denied")
