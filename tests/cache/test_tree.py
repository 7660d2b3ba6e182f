from hypothesis import given
from hypothesis import strategies as st

from ninfer.cache.path import Path
from ninfer.cache.tree import Tree

# Few distinct runs, some of them nearly a page long, so that paths share prefixes across the edges of pages.
RUNS = st.sampled_from([(0,), (1,), (256,), (0,) * 63, (1,) * 64])
TOKENS = st.lists(RUNS, min_size=1, max_size=4).map(lambda runs: sum(runs, ()))
SALTED = st.tuples(st.sampled_from(["", "a"]), TOKENS)


def path_of(salted):
    return Path.of(salted[1], salted[0])


def common(first, second):
    pairs = list(zip(first[1], second[1], strict=False)) if first[0] == second[0] else []
    return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


@given(SALTED, SALTED)
def test_keys_are_equal_exactly_where_the_salt_and_all_tokens_so_far_are(first, second):
    ours, theirs = path_of(first), path_of(second)
    assert ours.common_length(theirs) == common(first, second)
    assert len(set(ours.keys) & set(theirs.keys)) == common(first, second) // 64
    assert (ours.key == theirs.key) == (first == second)
    assert ours.key not in theirs.keys


@given(TOKENS, st.integers(0, 200))
def test_a_path_is_the_same_however_it_was_put_together(tokens, cut):
    whole = Path.of(tokens)
    joined = whole.prefix(cut).extended(tokens[cut:])
    assert (joined.text, joined.keys, len(joined)) == (whole.text, whole.keys, len(tokens))


@given(st.lists(SALTED, max_size=12), SALTED)
def test_the_tree_finds_what_a_search_of_everything_does(toggled, query):
    tree, present = Tree(), {}
    for salted in toggled:
        if salted in present:
            assert tree.ensure(path_of(salted)) is present[salted]
            tree.remove(present.pop(salted))
        else:
            present[salted] = tree.ensure(path_of(salted))

    on_the_way = [checkpoint for salted, checkpoint in present.items() if common(salted, query) == len(salted[1])]
    deepest = tree.deepest(path_of(query))
    assert list(deepest.lineage() if deepest else []) == sorted(on_the_way, key=lambda found: -found.position)
    assert tree.nearest(path_of(query))[1] == max((common(salted, query) for salted in present), default=0)
    for salted, checkpoint in present.items():
        below = {present[other] for other in present if other != salted and common(salted, other) == len(salted[1])}
        assert set(checkpoint.descendants()) == below
