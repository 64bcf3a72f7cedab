"""The progress bar for loading weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def loading_bar(title: str = "Loading") -> Iterator[Callable[[int, int], None]]:
    """Yields a callback for (bytes done, bytes in all). It draws only if stderr is a terminal."""
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        yield lambda _done, _total: None
        return

    with tqdm(desc=title, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)
            if done >= total:
                bar.close()

        yield report
