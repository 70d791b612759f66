"""Each file here is a case, under its own name. To add one, write a file with what `Case` lists; pdf.py is short."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import Protocol

from features.interfaces import Interface
from harness import Onefold

type Samples = Iterator[tuple[str, float]]  # a row's title, and seconds

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


class Case(Protocol):
    SIZES: tuple[int, ...]
    UNIT: str

    def prepare(self, onefold: Onefold, size: int) -> None:
        """Once for each size, in new folders."""

    def measure(self, onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
        """Once for each interface. Where it gives no sample, the table says n/a."""


def case_named(name: str) -> Case:
    return importlib.import_module(f"{__name__}.{name}")
