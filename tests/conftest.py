import gc
import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from helpers import make_images
from servers import FolderServer, S3Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that has been imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["T2I_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one, for this test alone."""
    monkeypatch.setenv("T2I_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Lightning writes into the working directory and the environment."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    for name in ("datamodules", "t2i_tokenizers"):  # as they are before any command has run
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("T2I_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs real photos and checkpoints in T2I_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def demo(tmp_path_factory, own_cache):
    """The demo data set, shared by all pytest workers."""
    from filelock import FileLock

    from datamodules.commands import main

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "t2i-demo"
    with FileLock(folder.with_suffix(".lock")):
        main(["demo", str(folder)])
    return folder


@pytest.fixture
def with_demo(demo, tmp_path):
    """A working directory in which the bundled configs find their data."""
    (tmp_path / "t2i-demo").symlink_to(demo)


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """50 noisy images of mixed shapes, with three captions each. Not to be changed."""
    return make_images(tmp_path_factory.mktemp("images"), 50)


@pytest.fixture
def t2i(capsys):
    """Runs a command in this process. Gives (exit status, all that it printed)."""
    from datamodules.commands import main

    def run(*args):
        capsys.readouterr()
        status, message = 0, ""
        try:
            main([str(arg) for arg in args])
        except SystemExit as stop:
            status, message = (1, stop.code) if isinstance(stop.code, str) else (stop.code, "")
        out, err = capsys.readouterr()
        return status, out if "--json" in args and not message else out + err + message

    return run


@pytest.fixture(scope="session")
def s3():
    yield (server := S3Server())
    server.stop()


@pytest.fixture
def http(tmp_path):
    """Serves the working directory."""
    yield (server := FolderServer(tmp_path))
    server.shutdown()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives (a family's tiny pipeline, its folder)."""
    from tiny_pipelines import build

    root, built = tmp_path_factory.mktemp("pipelines"), {}

    def get(family):
        if family not in built:
            built[family] = build(family)
            built[family].save_pretrained(root / family)
        return built[family], str(root / family)

    return get
