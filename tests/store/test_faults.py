"""Kills, full disks, races and leaks. `make stress` runs these at full length."""

import contextlib
import errno
import gc
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ttskit as tk
from benchmarks.harness import anonymous_mb
from tests.support import processes
from tests.test_docs import BLOCK, ROOT, read
from tests.toys import assert_all_same, make_items, tone_corpus
from ttskit.files import file_lock

pytestmark = pytest.mark.slow
STRESS = bool(os.environ.get("TTSKIT_STRESS"))
KILLS = 50 if STRESS else 3  # of each of the two writers
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and permissions")


def write(writer, folder, audio, version):
    """Write one of several versions of a store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ttskit.store.extracting.SHARD_SECONDS", 1)
        patch.setattr("ttskit.store.shards.SHARD_BYTES", 50_000)
        if writer == "write_store":
            return tk.write_store(folder, make_items(100, seed=version, bands=80))
        corpus = tk.Corpus({"audio": sorted(audio.iterdir()), "text": "a" * (version + 1)})
        # Both versions share some mels, and each computes, copies and drops others.
        corpus = corpus.with_columns(start=np.arange(len(corpus)) % 3 // 2 * 0.01 * version)
        return tk.prepare(corpus, folder)


def write_when_told(pipe, *arguments):
    tk.log_mel([0.0] * 999, 22_050), tk.Corpus({"text": ["a"]})  # imports are not worth killing
    pipe.send("ready")
    pipe.recv()
    write(*arguments)
    pipe.send("done")


def run_the_readme(pipe, folder):
    os.chdir(folder)
    first, job = (block[1] for block in BLOCK.finditer(read(ROOT / "README.md")))
    exec(first.replace("demo_corpus()", "demo_corpus()[:120]"), names := {})
    torch.optim.AdamW([torch.ones(1)])  # imports are not worth interrupting
    torch.manual_seed(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        pipe.send("ready")
        exec(job, names)
        pipe.send(names["model"].weight.tolist())


@pytest.fixture(scope="module")
def start():
    """Call it for a process that is ready to write, and the pipe that tells it to."""
    context = processes()

    def start(*arguments, target=write_when_told):
        ours, theirs = context.Pipe()
        process = context.Process(target=target, args=(theirs, *arguments), daemon=True)
        process.start()
        theirs.close()
        ours.recv()
        return process, ours

    return start


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    tone_corpus(folder, 24)
    return folder


@pytest.fixture(params=["prepare", "write_store"])
def writer(request):
    return request.param


@pytest.fixture
def clean(writer, audio, tmp_path):
    return [write(writer, tmp_path / f"clean{version}", audio, version) for version in (0, 1)]


def shard_stamps(folder):
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.arrow")
    }


def test_a_kill_leaves_the_old_store_or_the_new_one(writer, audio, clean, start, tmp_path):
    process, pipe = start(writer, tmp_path / "timed", audio, 1)
    began = time.perf_counter()
    pipe.send("go")
    pipe.recv()
    duration, rng, outcomes = time.perf_counter() - began, random.Random(0), []
    process.join()
    for trial in range(KILLS):
        folder, had_old = tmp_path / str(trial), trial % 2 == 0
        if had_old:
            write(writer, folder, audio, 0)
        process, pipe = start(writer, folder, audio, 1)
        pipe.send("go")
        time.sleep(rng.uniform(0, 1.1 * duration))
        process.kill()
        process.join()
        try:
            left = tk.open_store(folder)
        except tk.DataError as error:
            assert not had_old and "run it again" in str(error)
            outcomes.append("none yet")
        else:
            is_new = left.fingerprint == clean[1].fingerprint
            assert is_new or had_old
            assert_all_same(left, clean[is_new])
            outcomes.append("new" if is_new else "old")
        before = shard_stamps(folder)
        assert_all_same(write(writer, folder, audio, 1), clean[1])
        after = shard_stamps(folder)
        listed = len(json.loads((folder / "manifest.json").read_bytes())["shards"]) + 1
        assert len(after) == listed or os.name == "nt"
        assert all(before[name] == after[name] for name in before.keys() & after.keys())
        assert not list(folder.glob(".*.tmp"))
    counts = {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))}
    print(f"\n{writer}: {KILLS} kills left {counts}; no item was lost or wrong")


@posix_only
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_the_readmes_job_finishes_after_stops(start, tmp_path, stop):
    def run(folder, seconds=None):
        folder.mkdir(exist_ok=True)
        process, pipe = start(folder, target=run_the_readme)
        began = time.perf_counter()
        if not pipe.poll(seconds):
            os.kill(process.pid, getattr(signal, stop))
        result = None if seconds is not None else (pipe.recv(), time.perf_counter() - began)
        process.join()
        return result

    expected, duration = run(tmp_path / "whole")
    rng = random.Random(0)
    for trial in range(KILLS // 2 + 1):
        for share in (0.4, 1):  # the first stop tends to fall in the export
            run(tmp_path / str(trial), rng.uniform(0, share * duration))
        assert run(tmp_path / str(trial))[0] == expected
    print(f"\nThe README's job: {2 * trial + 2} stops by {stop}, and always the same weights")


def test_two_writers_take_turns(writer, audio, clean, start, tmp_path):
    folder = tmp_path / "shared"
    write(writer, folder, audio, 0)
    racers = [start(writer, folder, audio, version) for version in (1, 0)]
    for _, pipe in racers:
        pipe.send("go")
    fingerprints = [store.fingerprint for store in clean]
    while any(process.is_alive() for process, _ in racers):
        assert tk.open_store(folder).fingerprint in fingerprints
        time.sleep(0.001)
    assert [process.exitcode for process, _ in racers] == [0, 0]
    store = tk.open_store(folder)
    assert_all_same(store, clean[fingerprints.index(store.fingerprint)])


@posix_only
def test_running_out_of_space_keeps_the_old_store(writer, audio, clean):
    import resource

    folder, limits = clean[0].path, resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f"{folder}.*Make room") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            write(writer, folder, audio, 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and not list(folder.glob(".*.tmp"))
    assert_all_same(tk.open_store(folder), clean[0])
    assert_all_same(write(writer, folder, audio, 1), clean[1])


@contextlib.contextmanager
def read_only(folder):
    user = os.geteuid()
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    os.seteuid(user or 65_534)  # permissions do not bind root
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o755)


@posix_only
def test_a_read_only_store_opens_but_does_not_change(writer):
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o755)
        folder, audio = Path(scratch, "store"), Path(scratch, "audio")
        tone_corpus(audio, 4)
        old = write(writer, folder, audio, 0)
        with read_only(folder):
            with pytest.raises(PermissionError, match="Cannot write the store"):
                write(writer, folder, audio, 1)
            assert_all_same(tk.open_store(folder), old)
            if writer == "prepare":  # up to date, so there is nothing to write
                assert_all_same(write(writer, folder, audio, 0), old)


@posix_only
def test_a_second_user_never_writes_without_the_lock(writer):
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o755)
        folder, audio = Path(scratch, "store"), Path(scratch, "audio")
        tone_corpus(audio, 4)
        folder.mkdir()
        folder.chmod(0o777)
        old, user = write(writer, folder, audio, 0), os.geteuid()
        (theirs := folder / f"{'0' * 32}.arrow").touch()  # the first user is writing again
        with file_lock(folder / ".lock"):
            assert (folder / ".lock").stat().st_mode & 0o777 == 0o666  # so others can wait
            (folder / ".lock").chmod(0o444)  # as an earlier release or a strict umask leaves it
            os.seteuid(user or 65_534)
            try:
                with pytest.raises(PermissionError, match=rf"{folder}: \.lock.*Get permission"):
                    write(writer, folder, audio, 1)
                if writer == "prepare":
                    assert_all_same(write(writer, folder, audio, 0), old)
            finally:
                os.seteuid(user)
        assert theirs.exists()


@posix_only
def test_a_file_system_without_locks_is_named(writer, audio, clean, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.raises(OSError, match=f"{clean[0].path}.*No locks available"):
        write(writer, clean[0].path, audio, 1)


def test_running_out_of_maps_is_not_taken_for_damage(writer, audio, clean, monkeypatch):
    def refuse(_):
        raise OSError("Memory mapping file failed: Cannot allocate memory")

    monkeypatch.setattr("pyarrow.memory_map", refuse)
    for call in (tk.open_store, lambda folder: write(writer, folder, audio, 0)):
        with pytest.raises(OSError, match=f"{clean[0].path}.*vm.max_map_count"):
            call(clean[0].path)


def test_a_store_opens_although_it_changes_and_changes_back(tmp_path, monkeypatch):
    import pyarrow

    memory_map, first = pyarrow.memory_map, tk.write_store(tmp_path, [{"x": 1}])

    def map_amid_two_writes(path):
        monkeypatch.setattr(pyarrow, "memory_map", memory_map)
        tk.write_store(tmp_path, [{"x": 2}])
        try:
            return memory_map(path)
        finally:
            tk.write_store(tmp_path, [{"x": 1}])

    monkeypatch.setattr(pyarrow, "memory_map", map_amid_two_writes)
    assert tk.open_store(tmp_path).fingerprint == first.fingerprint


def test_windows_asks_to_close_a_store_that_needs_repair(tmp_path, monkeypatch):
    def replace(draft, path):
        error = PermissionError(errno.EACCES, "Access is denied", str(draft), None, str(path))
        error.winerror = 5
        raise error

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(PermissionError, match="close it") as caught:
        tk.write_store(tmp_path, [{"x": 1}])
    assert "Make room" not in str(caught.value)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("rounds", "steps"), [(200, None), (1000, 1)])
def test_nothing_piles_up(tmp_path, rounds, steps):
    def measure():
        gc.collect()
        maps = Path("/proc/self/maps").read_bytes().count(os.fsencode(tmp_path))
        return threading.active_count(), len(os.listdir("/proc/self/fd")), maps, anonymous_mb()

    loader = tk.Loader(tk.write_store(tmp_path, make_items(48, 0, 80, 800)), batch_size=16)
    for number in range(rounds):
        if number == rounds // 10:
            before = measure()
        assert sum(1 for _ in itertools.islice(loader, steps)) == (steps or 3)
        tk.open_store(tmp_path)
    after = measure()
    what = "abandoned iterators" if steps else "epochs"
    print(f"\nThreads, files, maps and MB over {rounds} {what}: {before} to {after}")
    # One leaked batch a round would be 700 MB; the margin is the pool's few buffers.
    assert all(a <= b for a, b in zip(after[:3], before)) and after[3] < before[3] + 30


def fetch_and_measure(items):
    return os.getpid(), len(tk.collate(items)["mel"]), anonymous_mb()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_hold_no_copy_of_the_features(tmp_path):
    rows = 1_000_000 if STRESS else 50_000
    mel = np.ones((1_000_000 // rows, 80), np.float32)  # 320 MB in all, or 80 MB a worker
    store = tk.write_store(tmp_path, ({"mel": mel} for _ in range(rows)))
    sampler = tk.BucketSampler(store.lengths("mel"), max_frames=2000)
    options = {"num_workers": 4, "persistent_workers": True, "collate_fn": fetch_and_measure}
    loader, first, seen = DataLoader(store, batch_sampler=sampler, **options), {}, 0
    inherited = anonymous_mb()
    for _ in range(3):
        for worker, count, megabytes in loader:
            assert megabytes < min(first.setdefault(worker, megabytes) + 20, inherited + 60)
            seen += count
    assert (len(first), seen) == (4, 3 * rows)
