"""Schedulers signal a job's whole process group. Workers leave it to their trainer to answer."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_KNOWS_SENDERS = hasattr(signal, "sigtimedwait")  # macOS and Windows do not


@contextmanager
def deaf_to_schedulers() -> Iterator[None]:
    """Processes that start in here never hear the signals that this one has handlers for."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    handled = {own for own in signal.valid_signals() if callable(signal.getsignal(own))}
    blocked = handled - {signal.SIGINT, signal.SIGCHLD, signal.SIGALRM, signal.SIGTERM}
    # A fork server would pass it on to processes that are not ours, and that could never be ended.
    if _KNOWS_SENDERS and multiprocessing.get_start_method() != "forkserver":
        blocked.add(signal.SIGTERM)
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, blocked | {signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def end_with_trainer() -> None:
    """Makes this worker end when its trainer dies or tells it to, and at no other SIGTERM."""
    if _KNOWS_SENDERS:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _watch(parent: int) -> None:
    # Under forkserver the parent is the server, which lives as long as its workers. Under fork,
    # the trainer seems alive while any later child of it is.
    trainer = multiprocessing.parent_process()
    while os.getppid() == parent and trainer and trainer.is_alive():
        if not _KNOWS_SENDERS:
            time.sleep(1)
        elif (sent := signal.sigtimedwait([signal.SIGTERM], 1)) and sent.si_pid == trainer.pid:
            os._exit(0)
    os._exit(1)  # or torch's worker would wait for ever to hand over its last batch
