"""Generate training batches in worker processes. The same seed and worker count produce the same batches."""

import itertools
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.errors import InputError

BUFFER_SLOT_COUNT = 3  # batches that each worker can prefetch

ExampleGenerator = Callable[[Generator], Iterator[tuple[Array, Array]]]  # yields (image, targets) indefinitely


@contextmanager
def start_batch_workers(
    generate_examples: ExampleGenerator,
    image_shape: Sequence[int],
    target_shape: Sequence[int],
    *,
    batch_size: int,
    worker_count: int,
    seed: int,
) -> Iterator[Iterator[tuple[Array, Array]]]:
    """Run `generate_examples` in `worker_count` processes, and yield an infinite iterator of (images, targets).

    `image_shape` and `target_shape` are the maximum shapes of one example. A smaller example fills the leading indices
    of each axis. Batches are transferred in shared memory, because a pipe cannot keep up with a GPU.
    """
    batch_dtype = np.dtype(
        [("images", np.uint8, (batch_size, *image_shape)), ("targets", np.float32, (batch_size, *target_shape))]
    )
    context = multiprocessing.get_context("spawn")
    workers = []
    for worker_index in range(worker_count):
        shared_memory = context.RawArray("B", BUFFER_SLOT_COUNT * batch_dtype.itemsize)
        parent_connection, child_connection = context.Pipe()
        process = context.Process(
            target=_run_worker,
            args=(generate_examples, [seed, worker_index], batch_dtype, shared_memory, child_connection),
            daemon=True,
        )
        process.start()
        child_connection.close()
        workers.append((process, np.frombuffer(shared_memory, batch_dtype), parent_connection))

    def receive_batches() -> Iterator[tuple[Array, Array]]:
        for _, buffer_slots, connection in itertools.cycle(workers):
            message = connection.recv()  # the index of a filled slot, or an error
            if isinstance(message, InputError):
                raise message
            batch = buffer_slots["images"][message].copy(), buffer_slots["targets"][message].copy()
            connection.send(message)
            yield batch

    try:
        yield receive_batches()
    finally:
        for process, _, _ in workers:
            process.terminate()
            process.join()


def _run_worker(
    generate_examples: ExampleGenerator,
    seed: list[int],
    batch_dtype: np.dtype[np.void],
    shared_memory: Any,
    connection: Connection,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(1)
    buffer_slots = np.frombuffer(shared_memory, batch_dtype)
    examples = generate_examples(np.random.default_rng(seed))
    with suppress(EOFError, ConnectionError):  # the parent process was killed
        for slot_index in itertools.chain(range(BUFFER_SLOT_COUNT), iter(connection.recv, None)):
            try:
                for example_index in range(batch_dtype["images"].shape[0]):
                    for field_name, values in zip(("images", "targets"), next(examples), strict=True):
                        buffer_slots[field_name][slot_index, example_index][tuple(map(slice, values.shape))] = values
            except InputError as error:
                connection.send(error)
                while True:  # keep the pipe open, so that the parent receives the error instead of a broken pipe
                    connection.recv()
            connection.send(slot_index)
