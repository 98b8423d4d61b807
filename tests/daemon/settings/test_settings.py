import os
import re
import socket
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from ranklink.errors import InvalidArgument
from ranklinkd.core.limits import Limits
from ranklinkd.settings import Settings, load
from tests.tools.paths import ROOT

SAMPLE = ROOT / "deploy" / "ranklinkd.toml"
EVERYTHING = Settings(
    run_dir=Path("/srv/Run"),
    key_file=Path("/srv/key"),
    listen=(("192.0.2.1", 16600), ("fd00::2", 0)),
    node_name="Node A",
    port_range=(20000, 20010),
    rdma_devices="^=mlx5_4,mlx5_5:2",
    idle_exit=2.5,
    detach=True,
    log_level="debug",
)

# The fixtures hold no state that one example could leave for the next.
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith("RANKLINKD_"):
            monkeypatch.delenv(name)


@pytest.fixture
def config(tmp_path):
    """Writes a config file and returns the flag that names it."""

    def write(contents):
        path = tmp_path / "ranklinkd.toml"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return f"--config={path}"

    return write


def read(*argv):
    return load(argv)[0]


def refusal(*argv):
    with pytest.raises(InvalidArgument) as caught:
        load(argv)
    return str(caught.value)


def test_defaults():
    loaded, check = load([])
    assert not check
    assert loaded.addresses == (("127.0.0.1", 16600),)
    assert loaded.model_dump() == {
        "run_dir": Path("/run/ranklink"),
        "key_file": None,
        "encrypt": False,
        "listen": (),
        "node_name": None,
        "port_range": (16600, 19999),
        "rdma_devices": None,
        "node_timeout": 10,
        "stall_after": 10,
        "idle_exit": None,
        "detach": False,
        "log_level": "info",
        "log_format": "text",
        "metrics": None,
        "health": None,
        "allowed_networks": (),
        **asdict(Limits()),
    }


def test_a_key_opens_every_address_by_default():
    loaded = read("--key-file", "/srv/key")
    assert (loaded.listen, loaded.addresses) == ((), (("0.0.0.0", 16600), ("::", 16600)))


def test_settings_are_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        read().detach = True


def test_every_flag():
    loaded, check = load(
        [
            *("--run-dir", "/srv/Run", "--key-file", "/srv/key", "--node-name", "Node A"),
            *("--listen", "192.0.2.1", "--listen", "[FD00::2]:0", "--port-range", "20000-20010"),
            *("--idle-exit", "2.5", "--detach", "--log-level", "debug", "--check"),
            *("--rdma-devices", "^=mlx5_4,mlx5_5:2"),
        ]
    )
    assert (loaded, check) == (EVERYTHING, True)
    assert loaded.addresses == loaded.listen


def test_every_variable(monkeypatch):
    for name, value in {
        "RUN_DIR": "/srv/Run\r",
        "KEY_FILE": "/srv/key",
        "LISTEN": "192.0.2.1, [fd00::2]:0,",
        "NODE_NAME": "Node A",
        "PORT_RANGE": "20000-20010",
        "RDMA_DEVICES": "^= mlx5_4, mlx5_5:2,\r",
        "IDLE_EXIT": "2.5",
        "DETACH": "1",
        "LOG_LEVEL": "DEBUG",
    }.items():
        monkeypatch.setenv(f"RANKLINKD_{name}", value)
    assert read() == EVERYTHING


@pytest.mark.parametrize(
    "lines",
    [
        [
            'run_dir = "/srv/Run"',
            'key_file = "/srv/key"',
            'listen = ["192.0.2.1", "[fd00::2]:0"]',
            'node_name = "Node A"',
            'port_range = "20000-20010"',
            'rdma_devices = "^=mlx5_4,mlx5_5:2"',
            "idle_exit = 2.5",
            "detach = true",
            'log_level = "debug"',
        ],
        [
            '\ufeffRun-Dir = " /srv/Run/ "\r',
            '" key_file " = "/srv/key "\r',
            'LISTEN = " 192.0.2.1:16600 , [FD00:0::2]:0"\r',
            '  node-name=" Node A"\r',
            'port_range = "20000 - 20010"\r',
            'RDMA-Devices = [" ^=mlx5_4", "mlx5_5 : 2 "]\r',
            'idle_exit = " 2.5 "\r',
            'detach = " TRUE"\r',
            'log_level = "Debug "\r',
        ],
    ],
    ids=["clean", "untidy"],
)
def test_every_key(config, lines):
    assert read(config("\n".join([*lines, ""]))) == EVERYTHING


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    flag = config('node_name = "file"\nlog_level = "error"\nidle_exit = 1\nlisten = "::1"')
    monkeypatch.setenv("RANKLINKD_CONFIG", flag.removeprefix("--config="))
    monkeypatch.setenv("RANKLINKD_NODE_NAME", "variable")
    monkeypatch.setenv("RANKLINKD_LOG_LEVEL", "warning")
    monkeypatch.setenv("RANKLINKD_DETACH", "true")
    monkeypatch.setenv("RANKLINKD_IDLE_EXIT", "")
    assert read("--node-name=flag", "--listen=127.0.0.2", "--no-detach") == Settings(
        node_name="flag", log_level="warning", idle_exit=1, listen="127.0.0.2"
    )


def test_the_config_flag_beats_its_variable(config, monkeypatch, tmp_path):
    monkeypatch.setenv("RANKLINKD_CONFIG", str(tmp_path / "absent"))
    assert read(config("idle_exit = 3")).idle_exit == 3


def test_relative_paths_follow_their_source(config, monkeypatch, tmp_path):
    flag = config('key_file = " keys/a"')
    monkeypatch.chdir("/")
    loaded = read(flag, "--run-dir", "here")
    assert (loaded.key_file, loaded.run_dir) == (tmp_path / "keys/a", Path("/here"))


def test_a_tilde_is_the_home_directory(config, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert read(config('key_file = "~/key"')).key_file == Path("/home/someone/key")


def test_the_longest_run_directory_holds_a_socket():
    with tempfile.TemporaryDirectory(dir="/tmp") as parent, socket.socket(socket.AF_UNIX) as probe:
        longest = f"{parent}/".ljust(95, "x")
        run_dir = read("--run-dir", longest).run_dir
        run_dir.mkdir()
        probe.bind(str(run_dir / "attach.sock"))
    assert "96 bytes, too long" in refusal("--run-dir", longest + "x")


@pytest.mark.parametrize(
    ("flag", "value", "fix"),
    [
        ("--run-dir", "", "expected a path"),
        ("--run-dir", "/" + "é" * 48, "at most 95"),
        ("--key-file", "~no-such-user/key", "write the path in full"),
        ("--listen", "", "expected ADDR or ADDR:PORT"),
        ("--listen", "localhost", "write an IP address"),
        ("--listen", "::1:16600", "write [::1]:16600"),
        ("--listen", "127.0.0.1:70000", "0 to 65535"),
        ("--listen", "127.0.0.1,127.0.0.1:16600", "127.0.0.1:16600 is listed twice"),
        ("--listen", "::1,::", "[::]:16600 already covers [::1]:16600"),
        ("--listen", "192.0.2.1", "ranklink keygen"),
        ("--listen", "127.0.0.1:0,::", "ranklink keygen"),
        ("--node-name", " ", "1 to 128 printable"),
        ("--node-name", "a\nb", "1 to 128 printable"),
        ("--node-name", "n" * 129, "1 to 128 printable"),
        ("--rdma-devices", "mlx5_0 mlx5_1", "joined by commas"),
        ("--rdma-devices", "mlx5_0,^mlx5_1", "joined by commas"),
        ("--port-range", "16600", "LOW-HIGH"),
        ("--port-range", "9-8", "LOW-HIGH"),
        ("--port-range", "0-8", "LOW-HIGH"),
        ("--port-range", "1-65536", "LOW-HIGH"),
        ("--idle-exit", "0", "seconds above 0"),
        ("--idle-exit", "nan", "seconds above 0"),
        ("--idle-exit", "5m", "seconds above 0"),
        ("--log-level", "loud", "debug, info, warning, error"),
    ],
)
def test_a_bad_flag_is_named_with_its_value_and_fix(flag, value, fix):
    message = refusal(flag, value)
    assert message.startswith(f"{flag} is ")
    assert repr(value) in message
    assert fix in message


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("RANKLINKD_DETACH", "maybe")
    assert refusal() == "RANKLINKD_DETACH is 'maybe': expected true or false"


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        ("idle_exit = true", "is True: expected a number of seconds"),
        ("listen = 16600", "is 16600: expected ADDR"),
        ("key_file = 7", "is 7: expected a path"),
        ('key_file = " "', "is ' ': expected a path"),
        ('run_dri = "/a"', "did you mean run_dir?"),
        ("zzz = 1", "expected one of run_dir, "),
        ('run-dir = "/a"\nrun_dir = "/a"', "is set again as 'run_dir'"),
        ("[daemon]\ndetach = true", "remove the [daemon] section"),
        ("\nlog_level = debug", "line 2"),
        ("detach =\N{NO-BREAK SPACE}true", "non-breaking spaces"),
        ("detach = true".encode("utf-16"), "save it as UTF-8"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_named(config, tmp_path, contents, fault):
    message = refusal(config(contents))
    assert str(tmp_path / "ranklinkd.toml") in message
    assert fault in message


def test_a_missing_file_is_an_error(tmp_path):
    assert "absent cannot be read: No such file" in refusal("--config", str(tmp_path / "absent"))


def test_a_misspelt_variable_gets_a_suggestion(monkeypatch):
    monkeypatch.setenv("RANKLINKD_KEYFILE", "/srv/key")
    assert refusal() == "unknown variable RANKLINKD_KEYFILE; did you mean RANKLINKD_KEY_FILE?"


def test_a_bad_command_line_is_an_error_and_not_an_exit():
    assert "did you mean --run-dir?" in refusal("--run", "/a")
    assert "--listen: expected one argument" in refusal("--listen")


@pytest.mark.parametrize(
    ("flag", "shown"), [("--version", version("ranklink")), ("--help", "--port-range LOW-HIGH")]
)
def test_version_and_help(capsys, flag, shown):
    with pytest.raises(SystemExit) as caught:
        load([flag])
    assert caught.value.code == 0
    assert shown in capsys.readouterr().out


def test_the_sample_gives_the_defaults():
    assert read("--config", str(SAMPLE)) == Settings()


def test_the_sample_shows_every_setting(config):
    uncommented = re.sub(r"(?m)^#(?=\w)", "", SAMPLE.read_text())
    assert read(config(uncommented)).model_fields_set == set(Settings.model_fields)


@seeded
@given(
    name=st.sampled_from(sorted(Settings.model_fields)),
    value=st.text(max_size=8) | st.text('0129:.-,[]"{}e ', max_size=12),
)
def test_any_key_and_value_loads_or_is_refused_clearly(config, name, value):
    for text in (value, f"'{value}'", f"['{value}']"):
        try:
            outcome = read(config(f"{name} = {text}")).model_fields_set
        except InvalidArgument as error:
            outcome = str(error)
        assert outcome == {name} or "ranklinkd.toml" in outcome
