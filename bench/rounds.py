"""Runs the programs in turn. Each round starts with a different one, so noise affects them all alike."""

import contextlib

from bench.model import Failed


def run(work, stage, settings):
    """Run a workload, and return each program's samples by its name."""
    samples = {entrant.name: [] for entrant in work.entrants}
    with contextlib.ExitStack() as running:
        turns = []
        for entrant in work.entrants:
            with _blaming(work, entrant.name):
                turns.append((entrant.name, running.enter_context(entrant.ready(stage, settings))))
        for _ in range(min(settings.rounds, work.most_rounds or settings.rounds)):
            for name, turn in turns:
                with _blaming(work, name):
                    samples[name].append(turn())
            turns.append(turns.pop(0))
    return samples


@contextlib.contextmanager
def _blaming(work, name):
    try:
        yield
    except (Failed, OSError) as error:
        raise Failed(f"{work.title}, {name}: {error}") from error
