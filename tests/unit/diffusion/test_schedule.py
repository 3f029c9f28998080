from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.diffusion.schedule import choose_steps


class Run:
    model_settings, branches, shares_step = None, 2, True

    def __init__(self, key, length, window=range(0), position=0):
        self.step_key, self.lengths, self.wants_exact = key, [length, length], bool(window)
        self.job, self.sample = SimpleNamespace(plan=SimpleNamespace(window=window)), SimpleNamespace(position=position)

    @property
    def is_exact(self):
        return self.sample.position in self.job.plan.window


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 100), st.integers(1, 10))
def test_the_oldest_distinct_steps_fill_the_budget_and_their_twins_ride_free(keys, tokens, most):
    runs = [Run(key, 5) for key in keys]
    oldest = list(dict.fromkeys(keys))[: min(most, max(1, tokens // 10))]
    assert choose_steps(runs, tokens, None, most) == {
        key: [run for run in runs if run.step_key == key] for key in oldest
    }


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
