"""The disk cache is private and bounded, and whatever befalls it costs only time."""

import errno
import os
import stat
import subprocess
import sys

import pytest
import torch

import ruda_fusion
from ruda_fusion.caching import store
from ruda_fusion.cli import main
from ruda_fusion.codegen import cache
from ruda_fusion.codegen.backend import Source
from tests.compare import compare


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def build(*texts, environment="one", options=None):
    """As a new process would. Returns how many kernels were compiled."""
    sources = [Source("kernel", text, None, options=options) for text in texts]
    loaded, compiled = cache.KernelCache().build(
        sources, environment, lambda source: source.text.encode(), lambda _, data: data.decode()
    )
    assert loaded == list(texts)
    return compiled


def test_the_key_covers_source_options_and_environment(folder):
    assert build("a", "b", "a") == 2
    assert build("b", "a") == 0
    assert [build("c"), build("a", options={"warps": 2}), build("a", environment="two")] == [
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"],
    ids=["emptied", "cut short", "changed"],
)
def test_a_damaged_entry_is_compiled_again(folder, damage):
    build("some kernel")
    (path,) = files(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert [build("some kernel"), build("some kernel")] == [1, 0]


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    # A file in the folder's place stops the superuser too.
    folder.write_text("")
    assert [build("a"), build("a")] == [1, 1]
    x = torch.ones(3)
    with ruda_fusion.fuse(backend="numpy") as context:
        y = x.neg().abs().neg().abs().floor()
    compare(y, x)
    assert (context.stats.kernels, context.stats.compiled) == (1, 1)


def test_an_entry_under_another_name_is_compiled_again(folder):
    build("a", "b")
    first, second = files(folder)
    first.write_bytes(second.read_bytes())
    assert build("a", "b") == 1


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert [build("a"), build("a"), files(folder)] == [1, 1, []]


def test_it_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        build("a")
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}
    assert modes == {0o700, 0o600}


def test_an_entry_that_others_can_write_is_not_run(folder):
    build("a")
    files(folder)[0].chmod(0o666)
    assert [build("a"), build("a")] == [1, 0]


def test_an_entry_of_another_user_is_not_run(folder, monkeypatch):
    build("a")
    if os.geteuid() == 0:
        os.chown(files(folder)[0], 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert build("a") == 1


def test_it_is_bounded_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_CACHE_SIZE", "3M")
    first, *others = (f"00{number}" for number in range(9))
    store.write("kernels", first, b"used")
    for key in others:
        for path in files(folder):
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert store.read("kernels", first) == b"used"
        store.write("kernels", key, b"never used")
    assert len(files(folder)) == 3
    build(*(str(number) * 1000 for number in range(1500)))
    assert 2**21 < sum(store.usage()["kernels"]) <= 3 * 2**20


def test_a_size_of_zero_keeps_nothing(folder, monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_CACHE_SIZE", "0")
    assert [build("a"), build("a"), folder.exists()] == [1, 1, False]


WRITER = """
import itertools
from ruda_fusion.caching import store
for turn in itertools.count():
    key = f"00{turn % 7}"
    store.write("kernels", key, key.encode() * 10_000)
    assert store.read("kernels", key) in (None, key.encode() * 10_000)
    if turn == 200:
        print(flush=True)
"""


def test_processes_share_it_and_may_be_killed(folder, monkeypatch, request):
    monkeypatch.setenv("RUDA_FUSION_CACHE_SIZE", "32M")
    command, root = [sys.executable, "-c", WRITER], request.config.rootpath
    writers = [subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) for _ in range(4)]
    try:
        assert [writer.stdout.readline() for writer in writers] == [b"\n"] * 4
        assert [writer.poll() for writer in writers] == [None] * 4
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    for key in (f"00{number}" for number in range(7)):
        assert store.read("kernels", key) in (None, key.encode() * 10_000)
        store.write("kernels", key, key.encode() * 10_000)
        assert store.read("kernels", key) == key.encode() * 10_000
    assert sum(map(sum, store.usage().values())) <= 32 * 2**20 // 256


def test_the_command_counts_and_clears_only_what_is_ours(folder, capsys):
    build("a", "b")
    (folder / "recorder" / "torch-old").mkdir(parents=True)
    (folder / "store" / "notes.txt").write_text("the user's")
    assert main(["cache", "info"]) == 0
    head, kernels, _ = capsys.readouterr().out.splitlines()
    assert head == f"{folder}: 0.0 MB of at most 1,024.0 MB"
    assert kernels.split()[:2] == ["kernels", "2"]
    assert main(["cache", "clear"]) == 0
    assert {path.name for path in folder.rglob("*")} == {"recorder", "store", "notes.txt"}
    assert build("a", "b") == 2


def test_doctor_says_what_to_do_about_it(folder, monkeypatch, capsys):
    folder.write_text("")
    main(["doctor"])
    assert "compiles anew; set RUDA_FUSION_CACHE" in capsys.readouterr().out
    monkeypatch.setenv("RUDA_FUSION_CACHE_SIZE", "lots")
    with pytest.raises(SystemExit):
        main(["doctor"])
    assert "'lots'; use a size like 500M" in capsys.readouterr().err
