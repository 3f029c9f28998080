import math

import pytest

from tests.unit.pool.fakes import fake_pool, request, seeds


def by_seed(index, previews):
    assert {(each.settings["steps"], each.settings["logprobs"]) for each in previews} == {(1, False)}
    return [-abs(seed % 10 - 2) for seed in seeds(previews)]


def test_only_the_best_and_the_worst_are_finished_with_their_previews_seeds():
    with fake_pool() as (pool, cluster):
        requests = [request(n=8, seed=seed, steps=3, logprobs=True) for seed in (10, 20)]
        groups = pool.generate_selected(requests, by_seed, preview={"steps": 1})
        assert list(map(seeds, groups)) == [[12, 17], [22, 27]]
        assert [(x.extra_fields["preview_score"], len(x.extra_fields["versions"])) for x in groups[0]] == [
            (0, 3),
            (-5, 3),
        ]
        assert (sum(len(asked) for *_, asked in cluster.asked), pool.metrics()["repeated_seeds"]) == (20, 0)
        assert seeds(pool.generate_selected(requests[:1], by_seed, lambda _: [3, 0, 1], {"steps": 1})[0]) == [
            13,
            10,
            11,
        ]


@pytest.mark.parametrize(
    ("score", "choose", "settings", "message"),
    [
        (lambda: 1 / 0, None, {}, "score: raised ZeroDivisionError"),
        (lambda: [1], None, {}, "score: must give 3 finite numbers"),
        (lambda: [1, math.nan, 2], None, {}, "score: must give 3 finite numbers"),
        (lambda: [3, 3, 3], [3], {}, "choose: "),
        (lambda: [3, 3, 3], [1, 1], {}, "choose: gave an index twice"),
        (lambda: [1, 2, 3], None, {"share_start": True}, "preview: gives one picture"),
    ],
)
def test_a_callers_mistake_fails_its_own_request(score, choose, settings, message):
    with fake_pool() as (pool, _):
        failed, finished = pool.generate_selected(
            [request(n=3, **settings), request(n=2, seed=5)],
            lambda index, previews: [0, 1] if index else score(),
            lambda scores: choose if len(scores) == 3 else [1],
            return_exceptions=True,
        )
    assert (message in str(failed), seeds(finished)) == (True, [6])
