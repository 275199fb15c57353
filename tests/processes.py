"""Real processes that start at once: each is forked from a server that has imported torch."""

import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from helpers import REPO, free_port

_PRELOADED = ["lightning.pytorch.cli", "datamodules.commands.train", "helpers"]


def run(*args, succeeds=True, ranks=1):
    """All that `python ARGS` prints. With `ranks`, each rank is launched as torchrun does it."""
    output, statuses = _launch(_as_python, [str(arg) for arg in args], ranks)
    assert (not any(statuses)) == succeeds, output[-4000:]
    return output


def on_ranks(count, function, *args):
    """Each rank's result of a module's function, in a gloo process group."""
    with tempfile.TemporaryDirectory() as folder:
        output, statuses = _launch(_as_rank, [folder, count, function, args], count)
        assert not any(statuses), output[-4000:]
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _launch(target, arguments, ranks, timeout=240):
    """(output, exit statuses), once every process that they started has ended too."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    environment = os.environ | {"PYTHONPATH": str(REPO / "tests"), "OMP_NUM_THREADS": "1"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    reader, writer = context.Pipe(duplex=False)
    processes = []
    for rank in range(ranks):
        place = {"LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}
        setting = (target, arguments, environment | place, writer)
        processes.append(context.Process(target=_in_child, args=setting))
        processes[-1].start()
    writer.close()
    output, deadline = b"", time.monotonic() + timeout
    with reader:
        while wait([reader], max(0, deadline - time.monotonic())):
            if not (more := os.read(reader.fileno(), 1 << 16)):
                for process in processes:
                    process.join()
                return output.decode(), [process.exitcode for process in processes]
            output += more
    for process in processes:
        os.killpg(process.pid, signal.SIGKILL)
    raise AssertionError("It hung:\n" + output.decode()[-3000:])


def _in_child(target, arguments, environment, output):
    os.setsid()
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    output.close()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)
    target(*arguments)


def _as_python(first, *rest):
    if first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def _as_rank(folder, count, function, args):
    rank = int(os.environ.get("LOCAL_RANK", 0))
    dist.init_process_group("gloo", rank=rank, world_size=count)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()
