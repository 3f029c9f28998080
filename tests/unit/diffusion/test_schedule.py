import itertools
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.diffusion.loop.schedule import choose_steps


class Run:
    model_settings, branches, shares_step = None, 2, True

    def __init__(self, key, length, window=range(0), position=0, steps=6):
        self.step_key, self.lengths, self.wants_exact = key, [length, length], bool(window)
        self.step_tokens = 2 * length
        self.job = SimpleNamespace(plan=SimpleNamespace(window=window, steps=range(steps)))
        self.sample = SimpleNamespace(position=position)

    @property
    def is_exact(self):
        return self.sample.position in self.job.plan.window


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 100))
def test_the_oldest_distinct_steps_fill_the_budget_and_their_twins_ride_free(keys, tokens):
    runs = [Run(key, 5) for key in keys]
    oldest = list(dict.fromkeys(keys))[: max(1, tokens // 10)]
    assert choose_steps(runs, tokens, None) == {key: [run for run in runs if run.step_key == key] for key in oldest}


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(1, 4), st.integers(1, 100))
def test_every_run_ends_and_exact_passes_are_full_while_more_are_coming(starts, rows, tokens):
    runs = [Run(index, 5, range(start, start + 2)) for index, start in enumerate(starts)]
    for _ in range(6 * len(runs)):
        going = [run for run in runs if run.sample.position < 6]
        chosen = [run for alike in choose_steps(going, tokens, rows).values() for run in alike]
        if any(run.sample.position < run.job.plan.window.start for run in going):
            assert sum(run.is_exact for run in chosen) % rows == 0
        for run in chosen:
            run.sample.position += 1
    assert [run.sample.position for run in runs] == [6] * len(runs)


def steps_until_done(runs, rows):
    """Yields the runs of each step."""
    while going := [run for run in runs if run.sample.position < len(run.job.plan.steps)]:
        yield (chosen := [run for alike in choose_steps(going, 10**6, rows).values() for run in alike])
        for run in chosen:
            run.sample.position += 1


@given(st.integers(1, 4), st.integers(1, 3), st.randoms())
def test_whole_cohorts_never_need_filler(rows, micro_batches, random):
    windows = [range(start := random.randrange(4), start + 2) for _ in range(rows * micro_batches)]
    runs = [Run(index, 5, window, steps=10) for index, window in enumerate(windows)]
    assert all(sum(run.is_exact for run in step) % rows == 0 for step in steps_until_done(runs, rows))


@given(st.integers(1, 198), st.integers(1, 15))
def test_a_sample_waits_for_company_no_longer_than_filling_would_cost(start, others):
    def rows_before_it_ends(exact_rows):
        short = Run("short", 5, range(1), steps=2)
        runs = [short, *(Run(index, 5, range(start, start + 1), steps=200) for index in range(others))]
        steps = itertools.takewhile(lambda _: short.sample.position < 2, steps_until_done(runs, exact_rows))
        return sum(map(len, steps))

    # Against a run that waits for nobody. The wait may be a step longer than what is saved, for each of the others.
    assert rows_before_it_ends(16) <= rows_before_it_ends(None) + 16 + 2 * others
