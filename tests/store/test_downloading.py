"""Stores by URL, from fsspec's memory and from a server on the loopback."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import fsspec
import pytest

import ttskit as tk
from tests.toys import assert_all_same, make_items
from ttskit.store import shards
from ttskit.store.cache import clear_cache, describe_cache

pytestmark = pytest.mark.slow


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    store = tk.write_store(tmp_path / "store", make_items(40, bands=80))
    assert len(list(store.path.glob("*.arrow"))) > 3
    return store


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        self.server.sent.append(name := self.path.rsplit("/", 1)[1])
        target.write(self.server.damage.get(name, bytes)(source.read()))

    def log_message(self, *_):
        pass


@contextmanager
def serving(store):
    pytest.importorskip("aiohttp")
    handler = partial(Handler, directory=store.path.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.sent, server.damage = [], {}
        server.url = f"http://127.0.0.1:{server.server_port}/store"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def assert_same_batches(a, b):
    assert a.fingerprint == b.fingerprint
    assert_all_same(tk.Loader(a, max_frames=400), tk.Loader(b, max_frames=400))


def test_a_store_in_a_bucket_follows_its_changes(store, tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for each in store, tk.write_store(tmp_path / "later", make_items(7)):
        for path in each.path.glob("[!.]*"):
            memory.put_file(path, f"{url}/{path.name}")
        opened = tk.open_store(f"{url}/")
        assert_same_batches(pickle.loads(pickle.dumps(opened)), each)
        names = [{path.name for path in x.path.glob("*.arrow")} for x in (opened, each)]
        assert names[0] == names[1]
    assert "opened by URL" in describe_cache()
    assert clear_cache() == [] and not opened.path.exists()
    with pytest.raises(tk.DataError, match="memory://nowhere is not a store"):
        tk.open_store("memory://nowhere")
    memory.pipe_file(f"{url}/manifest.json", b'{"format": "ttskit-st')
    with pytest.raises(tk.DataError, match=f"{url}.manifest.json .* damaged"):
        tk.open_store(url)


def test_ranks_share_one_download_which_then_opens_offline(store):
    with serving(store) as server, ThreadPoolExecutor(3) as ranks:
        for opened in ranks.map(tk.open_store, [server.url] * 3):
            assert_same_batches(opened, store)
    files = sorted(name for name in server.sent if name.endswith(".arrow"))
    assert files == sorted(path.name for path in store.path.glob("*.arrow"))
    with pytest.warns(UserWarning, match="cannot be reached.*Using the copy in the cache"):
        assert_same_batches(tk.open_store(server.url), store)
    with pytest.raises(tk.DataError, match="no whole copy") as caught:
        tk.open_store(server.url.replace("//", "//ann:secret@"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("damage", [lambda x: x[:999], lambda x: x[:999] + b"?" + x[1000:]])
def test_a_cut_off_or_altered_file_is_never_used_and_the_rest_is_kept(store, damage):
    name = shards.read_manifest(store.path)["shards"][-1]["file"]
    with serving(store) as server:
        server.damage[name] = damage
        for _ in range(2):
            with pytest.raises(tk.DataError, match=f"/store/{name} (could not|does not match)"):
                tk.open_store(server.url)
        server.damage, server.sent = {}, []
        assert_same_batches(tk.open_store(server.url), store)
        assert server.sent == ["manifest.json", name]


@pytest.mark.parametrize("error", [ImportError, PermissionError])
def test_a_missing_package_or_a_refusal_does_not_open_the_copy(store, monkeypatch, tmp_path, error):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for path in store.path.glob("[!.]*"):
        memory.put_file(path, f"{url}/{path.name}")
    tk.open_store(url)
    monkeypatch.setattr(type(memory), "cat_file", Mock(side_effect=error("the cause")))
    with pytest.raises(tk.DataError, match="cannot be opened .the cause.*credentials"):
        tk.open_store(url)


def test_an_unknown_protocol_is_named(store):
    with pytest.raises(tk.DataError, match="cannot be opened .*nosuch"):
        tk.open_store("nosuch://store")


def test_a_file_url_with_escapes(store, tmp_path):
    moved = store.path.rename(tmp_path / "josé's store")
    assert tk.open_store(moved.as_uri()).fingerprint == store.fingerprint
