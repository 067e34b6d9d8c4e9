"""Users' text stays text in errors and logs."""

import shutil

from tests.support import spawn

RETITLE = "\x1b]0;owned\x07"


def test_escape_codes_reach_the_terminal_in_no_error_or_warning(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run.path, tmp_path / RETITLE)
    for path in folder.glob("checkpoints/*/checkpoint.json"):
        path.write_bytes(b"")
    *warnings, error = spawn("sample", folder, "--out", tmp_path / "out", status=1).stderr.splitlines()
    assert warnings and all(r"\x1b]0;owned\x07" in line for line in [*warnings, error])


def test_escape_codes_reach_the_terminal_in_no_usage_error():
    assert "\x1b" not in spawn("trust", "a.py:A", RETITLE, status=2).stderr
