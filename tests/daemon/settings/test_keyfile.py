import os
import stat
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklink.cli.keygen import write_key
from ranklink.errors import InvalidArgument, PermissionDenied
from ranklinkd.settings.keyfile import read_keys

KEY = bytes(range(0xA0, 0xC0))
HEX = KEY.hex()


def key_file(directory, contents, mode=0o600):
    path = directory / "cluster.key"
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    path.chmod(mode)
    return path


@pytest.mark.parametrize(
    "contents",
    [
        HEX,
        f"{HEX}\n",
        f"\ufeff{HEX.upper()}\r\n",
        f"\n# The cluster key\n\t {HEX}  # since March\n\n",
        KEY.hex(" "),
        b"# cl\xe9\n" + HEX.encode(),
    ],
)
def test_reads_the_key_however_it_was_saved(tmp_path, contents):
    assert read_keys(key_file(tmp_path, contents)) == (KEY,)


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        ("", "holds no key"),
        (f"# {HEX}\n", "holds no key"),
        (HEX[:-1], "63 digits on line 1"),
        (f"\n{HEX}00", "66 digits on line 2"),
        (f"{HEX[:-1]}g", "not a hex digit on line 1"),
        (KEY, "not a hex digit"),
        (HEX.encode("utf-16"), "not a hex digit"),
        (f"{HEX}\n{HEX}\n{HEX}\n", "third key on line 3"),
        pytest.param(HEX + "\n" * 100_000, "larger than 64 KiB", id="huge"),
    ],
)
def test_a_malformed_file_is_refused_without_being_quoted(tmp_path, contents, fault):
    path = key_file(tmp_path, contents)
    with pytest.raises(InvalidArgument, match=fault) as caught:
        read_keys(path)
    shown = "".join(traceback.format_exception(caught.value))
    assert str(path) in shown
    assert not any(HEX[start : start + 8] in shown for start in range(len(HEX) - 8))


@pytest.mark.parametrize("mode", [0o640, 0o620, 0o610, 0o604, 0o602, 0o601])
def test_a_file_open_to_others_is_refused(tmp_path, mode):
    path = key_file(tmp_path, HEX, mode)
    with pytest.raises(PermissionDenied, match=f"{mode:04o}.*chmod 600 {path}"):
        read_keys(path)


def test_a_read_only_file_behind_a_link_is_accepted(tmp_path):
    link = tmp_path / "link"
    link.symlink_to(key_file(tmp_path, HEX, 0o400))
    assert read_keys(link) == (KEY,)


def test_a_missing_file_says_how_to_make_one(tmp_path):
    with pytest.raises(InvalidArgument, match=r"does not exist.*ranklink keygen"):
        read_keys(tmp_path / "absent")


@pytest.mark.parametrize(("make", "fault"), [(os.mkfifo, "regular file"), (os.mkdir, "directory")])
def test_only_a_regular_file_is_read(tmp_path, make, fault):
    make(tmp_path / "odd", 0o700)
    with pytest.raises(InvalidArgument, match=fault):
        read_keys(tmp_path / "odd")


@settings(derandomize=True, database=None, deadline=None)
@given(before=st.binary(max_size=4), after=st.binary(max_size=4))
def test_stray_bytes_never_give_another_key(tmp_path_factory, before, after):
    path = key_file(tmp_path_factory.mktemp("key"), before + HEX.encode() + after)
    try:
        (key,) = read_keys(path)
    except InvalidArgument:
        key = None
    assert key in (KEY, None)


@pytest.mark.parametrize("umask", [0, 0o277])
def test_keygen_writes_a_fresh_private_key(tmp_path, umask):
    previous = os.umask(umask)
    try:
        write_key(tmp_path / "a")
        write_key(tmp_path / "b")
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600
    assert len(read_keys(tmp_path / "a")[0]) == 32
    assert read_keys(tmp_path / "a") != read_keys(tmp_path / "b")


def test_keygen_never_overwrites(tmp_path):
    path = key_file(tmp_path, HEX)
    with pytest.raises(InvalidArgument, match="already exists"):
        write_key(path)
    assert read_keys(path) == (KEY,)


def test_keygen_does_not_follow_a_dangling_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    with pytest.raises(InvalidArgument, match="already exists"):
        write_key(tmp_path / "link")
    assert not (tmp_path / "target").exists()


def test_keygen_names_a_missing_directory(tmp_path):
    with pytest.raises(InvalidArgument, match="absent/key: No such file or directory"):
        write_key(tmp_path / "absent" / "key")
