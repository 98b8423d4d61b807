"""Config files as editors save them and as people paste them."""

import pytest

from ranklink import InvalidArgument
from ranklinkd.settings import load

CLEAN = '# A node\nnode_name = "nœud"\nmax_batch = 7\n'


def loaded(tmp_path, text):
    (tmp_path / "config").write_bytes(text.encode())
    return load([f"--config={tmp_path / 'config'}"])[0]


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_any_line_ending_will_do(tmp_path, ending):
    settings = loaded(tmp_path, CLEAN.replace("\n", ending))
    assert (settings.node_name, settings.max_batch) == ("nœud", 7)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(f"```toml\n{CLEAN}```\n", "lines of ```"), ("node_name = “n”", "curly quotes")],
)
def test_what_pasting_adds_is_named(tmp_path, text, cause):
    with pytest.raises(InvalidArgument, match=cause):
        loaded(tmp_path, text)
