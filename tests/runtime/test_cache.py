"""`enable_cache`, in new processes, since it changes JAX's global settings."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import sys
import jax
import jaxkern as jk

def compile(n):
    jax.jit(lambda x: x + n)(1.0)
"""


@pytest.fixture
def run(tmp_path):
    def run(program, **variables):
        kept = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        variables = kept | {"XDG_CACHE_HOME": str(tmp_path / "home")} | variables
        command = [sys.executable, "-c", PRELUDE + program, str(tmp_path / "a"), tmp_path / "b"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
        assert not done.returncode, done.stderr
        assert "compilation cache" not in done.stderr
        return done.stdout.splitlines()

    return run


def entries(folder):
    return sorted(folder.glob("*-cache"))


def test_entries_that_are_cut_short_are_replaced(run, tmp_path):
    program = "jk.enable_cache(sys.argv[1]); compile(1); compile(2); compile(3)"
    # The second call has seen the entries whole.
    run(program + "; jk.enable_cache(sys.argv[1])")
    half, empty, whole = found = entries(tmp_path / "a")
    size, written = half.stat().st_size, whole.stat().st_mtime_ns
    os.truncate(half, size // 2)
    os.truncate(empty, 0)
    run(program)
    assert entries(tmp_path / "a") == found
    assert min(half.stat().st_size, empty.stat().st_size) > 0.75 * size
    assert whole.stat().st_mtime_ns == written


def test_the_least_recently_used_entries_make_room_and_other_files_stay(run, tmp_path):
    run("jk.enable_cache(sys.argv[1]); compile(1); compile(2); compile(3)")
    found, other = entries(tmp_path / "a"), tmp_path / "a" / "notes-cache"
    other.write_text("mine")
    for file, used in zip([*found, other], [4000, 2000, 3000, 1000], strict=True):
        os.utime(file, (used, 1000))
    run(f"jk.enable_cache(sys.argv[1], {found[0].stat().st_size + found[2].stat().st_size})")
    assert entries(tmp_path / "a") == [found[0], found[2], other]


def test_a_second_call_moves_the_cache(run, tmp_path):
    printed = run(
        "print(jk.enable_cache()); compile(1)\n"
        "print(jk.enable_cache(sys.argv[2])); compile(2); compile(3)"
    )
    folders = [tmp_path / "home" / "jaxkern", tmp_path / "b"]
    assert printed == list(map(str, folders))
    assert [len(entries(folder)) for folder in folders] == [1, 2]


def test_the_folder_that_jax_is_given_is_the_default_and_loses_no_whole_entry(run, tmp_path):
    printed = run(
        "jk.enable_cache(); compile(1); print(jk.enable_cache(max_bytes=0))",
        JAX_COMPILATION_CACHE_DIR=str(tmp_path / "a"),
    )
    assert printed == [str(tmp_path / "a")]
    assert len(entries(tmp_path / "a")) == 1
    assert not (tmp_path / "home").exists()
