"""What was written for the release still means the same."""

import json
import pickle
import shutil
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

import ranklink
from ranklink.collectives import scheduler
from tests.compat.release import PYTHONS, SOURCE
from tests.tools.paths import ROOT
from tests.tools.wheels import run

_SHOW_SETTINGS = """
import json, sys
from ranklinkd.daemon import node_name
from ranklinkd.reloading import keys_of
from ranklinkd.settings import load
settings, _ = load(sys.argv[1:])
keys = [key.hex() for key in keys_of(settings)]
print(json.dumps({**dict(settings), "keys": keys, "node": node_name(settings)}, default=str))
"""
_USE_OLD_NAMES = """
import ranklink
print(ranklink.PeerLost.about(rank=1, node="n", pid=2, cause="died", deed="has died"))
# The release's wire page names this function, and `import ranklink` was enough to reach it.
schedule = ranklink.collectives.planner.schedule
from ranklink.collectives.layout import Layout
from ranklink.collectives.names import Choice
from ranklink.collectives.schedule import Call, Operation, Place
layout, choice = Layout([(0, 0), (0, 0)]), Choice.parse("ring-ring-ring")
send = schedule(Call(Operation.BROADCAST, 8), layout, choice, 0).passes[0].rounds[0].steps[0]
print([isinstance(field, Place) for field in send], hasattr(ranklink.collectives, "nothing"))
"""
_PICKLE_ERRORS = """
import pickle, ranklink
fields = dict(cause=ranklink.Cause.FROZEN, ranks=[2], node="n", pid=3, details={"tag": 1})
kinds = [ranklink.Error, *ranklink.Error.__subclasses__()]
print(pickle.dumps({kind.__name__: kind("text", **fields) for kind in kinds}).hex())
"""
_FIRST, _SECOND = bytes(range(32)).hex(), bytes(range(32, 64)).hex()


def breaks(protos):
    with tempfile.TemporaryDirectory() as directory:
        released = shutil.copytree(SOURCE / "protos", Path(directory, "protos"))
        # The release had no go_package. Adding it here makes any later change to it a break.
        for proto in released.glob("ranklink/v1/*.proto"):
            proto.write_text(f'{proto.read_text()}option go_package = "ranklink/v1;ranklinkv1";\n')
        command = ["buf", "breaking", protos, "--against", released]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout + done.stderr


def test_no_proto_has_a_breaking_change():
    assert breaks(ROOT / "protos") == (0, "")


def test_a_renamed_field_would_be_noticed(tmp_path):
    job = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "ranklink/v1/job.proto"
    job.write_text(job.read_text().replace("world_size =", "size ="))
    status, said = breaks(tmp_path / "protos")
    assert status
    assert "world_size" in said


def test_every_public_name_parameter_and_flag_remains():
    program = Path(__file__).with_name("surface.py")
    old, new = (json.loads(run(python, "-P", program)) for python in PYTHONS.values())
    assert {"ranklink.Group.all_reduce", "ranklink why --history"} <= old.keys()
    assert not old.keys() - new.keys()
    for name, before in old.items():
        assert [each for each in before if each not in new[name]] == [], name
        assert all(is_optional for *_, is_optional in (p for p in new[name] if p not in before))
        positional = [each for each in before if each[1].startswith("POSITIONAL")]
        assert new[name][: len(positional)] == positional, name


@pytest.fixture
def files(scratch):
    # Git keeps no mode that a key file may have.
    for path in shutil.copytree(ROOT / "tests/fixtures/release", scratch / "etc").iterdir():
        path.chmod(0o600)
    return scratch / "etc"


def settings(*flags):
    return [json.loads(run(python, "-c", _SHOW_SETTINGS, *flags)) for python in PYTHONS.values()]


def test_its_config_file_gives_the_same_settings(files):
    old, new = settings(f"--config={files / 'ranklinkd.toml'}")
    assert {name: new[name] for name in old} == old
    assert (new["run_dir"], new["keys"], new["max_batch"]) == (str(files / "run"), [_FIRST], 1004)


def test_its_sample_and_a_rotation_s_key_file_give_the_same_node_and_keys(files):
    sample = SOURCE / "deploy/ranklinkd.toml"
    old, new = settings(f"--config={sample}", f"--key-file={files / 'two-keys'}")
    # Running ranks refuse a daemon that comes back under another name.
    assert new["node"] == old["node"]
    assert new["keys"] == old["keys"] == [_SECOND, _FIRST]


def test_a_node_that_sets_listen_keeps_its_name(scratch):
    old, new = settings(f"--run-dir={scratch}", "--listen=127.0.0.2:17000", "--listen=::1")
    assert new["node"] == old["node"]


def test_every_public_module_keeps_its_import_path():
    files = (SOURCE / "clients").glob("ranklink/**/*.py")
    paths = [file.relative_to(SOURCE / "clients").with_suffix("").parts for file in files]
    modules = {".".join(parts).removesuffix(".__init__") for parts in paths}
    # Importing PyTorch is slow, and test_torch.py does it.
    public = {name for name in modules if "._" not in name} - {"ranklink.torch"}
    assert {"ranklink.pair", "ranklink.cli.checks.rdma", "ranklink.collectives.planner"} <= public
    run(PYTHONS["new"], "-P", "-c", f"import {', '.join(sorted(public))}; ranklink.cli.main.main")
    assert import_module("ranklink.collectives.planner").schedule is scheduler.schedule


def test_a_program_may_use_names_that_have_changed():
    old, new = (run(PYTHONS[age], "-P", "-c", _USE_OLD_NAMES) for age in ("old", "new"))
    assert new == old
    assert new.splitlines() == ["rank 1 (node n, pid 2) has died", "[False, True, False] False"]


def test_the_errors_that_it_pickled_load():
    errors = pickle.loads(bytes.fromhex(run(PYTHONS["old"], "-P", "-c", _PICKLE_ERRORS)))
    assert len(errors) == 8
    for name, error in errors.items():
        assert type(error) is getattr(ranklink, name)
        assert error.cause is ranklink.Cause.FROZEN
        assert (str(error), error.ranks, error.node, error.pid) == ("text", [2], "n", 3)
        assert error.tag == 1
