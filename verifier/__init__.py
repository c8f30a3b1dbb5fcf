"""A Verifier node for the TrueOpen inference network. `Verifier` is the Python API."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verifier.task.pipeline import Verified, Verifier

__all__ = ["Verified", "Verifier"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    from verifier.task import pipeline  # on first use, so that the command line starts at once

    return getattr(pipeline, name)
