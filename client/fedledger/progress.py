"""Progress bars. They are written to standard error, so standard output holds only the result."""

from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fedledger_node.schemas.rounds import RoundInfo


def create_progress() -> Progress:
    """Return an empty progress display, to be used as a context manager."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
    )


def add_round_progress_bar(progress: Progress, description: str) -> Callable[[RoundInfo], None]:
    """Add a bar labelled `description` to `progress`.

    Returns:
        The callback that updates the bar, for `Client.rounds.follow`.
    """
    task_id = progress.add_task(description, total=None)
    total = 1

    def on_progress(round_info: RoundInfo) -> None:
        nonlocal total
        if round_info.progress:
            total = round_info.progress.total
            progress.update(task_id, completed=round_info.progress.done, total=total)
        if round_info.status == "published":
            progress.update(task_id, completed=total, total=total)

    return on_progress
