"""A migration: finding the pairs of a run whose state, before version 4, does not store them.

It cannot be in `storage.migrations`, which lies below the code that finds pairs. The run's
fingerprint says when the right pairs are found. From then on, the run stores them.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress

from candle_cli.data.earlier_rules import earlier_rules
from candle_cli.doubts import refuse
from candle_cli.errors import CandleError
from candle_cli.runtime.progress import Progress
from candle_cli.training.state import RunState
from candle_cli.training.training_data import TrainingData


def find_data_again(
    state: RunState, guess: Callable[[], TrainingData], progress: Progress
) -> TrainingData:
    """`guess` splits the folders by scene, and leaves out nothing that old releases kept."""
    if state.fingerprint is not None:
        for rules in (nullcontext, earlier_rules):
            with suppress(CandleError), rules():
                if (data := guess()).fingerprint == state.fingerprint:
                    return data
        return guess()  # The caller refuses it as other data.

    # Version 1 has no fingerprint, so only the names and the numbers of pairs can be compared.
    try:
        with earlier_rules():
            data = guess()
    except CandleError:
        data = guess()
    if data.counts != state.pair_counts:
        change = f"this run began with {sum(state.pair_counts)} pairs, and has {sum(data.counts)}"
        # With several data sets, version 1 trained on scenes that another of them held out.
        if len(data.names) > 1 and list(data.names) == state.data_names:
            progress.notice(f"{change} without the scenes that are held out")
        else:
            refuse("other-data", f"{change}. Name the first command's data")
    return data
