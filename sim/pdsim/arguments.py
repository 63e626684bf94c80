"""The numbers that the commands' flags take."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress


def positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"`{text}` is not a plain number above 0")


def at_least(least: float) -> Callable[[str], float]:
    """With a whole number as `least`, it takes only whole numbers."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= (value := type(least)(text)) < math.inf:
                return value
        kind = "whole" if isinstance(least, int) else "plain"
        raise argparse.ArgumentTypeError(f"`{text}` is not a {kind} number of at least {least:g}")

    return parse
