"""Progress bars. They are drawn only if stderr is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Progress = Callable[[int, int], None]  # takes how much is done, and how much there is


@contextmanager
def progress_bar(
    title: str, unit: str, *, delay: float = 0, shown: bool = True
) -> Iterator[Progress]:
    """It appears after `delay` seconds."""
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        yield lambda _done, _total: None
        return

    disable = None if shown else True
    with tqdm(
        desc=title, unit=unit, unit_scale=unit == "B", leave=False, delay=delay, disable=disable
    ) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)
            if done >= total:
                bar.close()

        yield report


def loading_bar(title: str = "Loading") -> AbstractContextManager[Progress]:
    return progress_bar(title, "B")
