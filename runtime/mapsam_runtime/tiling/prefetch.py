"""Run a generator in a background thread, with a bounded queue to its consumer."""

import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress


@contextmanager
def prefetch_items[T](generator: Generator[T], queue_size: int = 2) -> Iterator[Iterator[T]]:
    """Queue up to `queue_size` items of `generator`; a `queue_size` of 0 starts no thread.

    Exceptions propagate to the consumer. Exiting the context stops and joins the thread.
    """
    if not queue_size:
        with closing(generator):
            yield generator
        return
    item_queue = queue.Queue[tuple[T] | BaseException | None](queue_size)
    stop_event = threading.Event()

    def produce_items() -> None:
        try:
            with closing(generator):
                for item in generator:
                    item_queue.put((item,))
                    if stop_event.is_set():
                        return
            item_queue.put(None)
        except BaseException as error:
            item_queue.put(error)

    def consume_items() -> Iterator[T]:
        while (entry := item_queue.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            yield entry[0]

    thread = threading.Thread(target=produce_items, daemon=True)
    thread.start()
    try:
        yield consume_items()
    finally:
        stop_event.set()
        while thread.is_alive():
            with suppress(queue.Empty):
                item_queue.get_nowait()
            thread.join(0.01)
