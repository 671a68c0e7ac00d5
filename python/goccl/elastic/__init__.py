"""Training on workers that come and go, to the same bits as on one. docs/guide/elastic.md is its manual."""

# The core decides what a worker does next, and this package does that to torch's tensors. Start at _job.py.
#
# - _worker.py translates to gocclWorker.
# - _shards.py runs the user's backward passes, _sums.py adds up their gradients, and _order.py has the fixed order.
# - _snapshot.py copies the training state, and _checkpoints.py stores that.
# - _trainer.py is Hugging Face's Trainer on a Job.

from typing import TYPE_CHECKING, Any

from goccl.elastic._job import Job

if TYPE_CHECKING:
    from goccl.elastic._trainer import Trainer as Trainer

__all__ = ["Job"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from goccl.elastic._trainer import Trainer  # It needs transformers.

    return Trainer
