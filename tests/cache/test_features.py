from ninfer.cache.features import FeatureCache


def filled(keys):
    cache = FeatureCache(32 * len(keys))
    for key in keys:
        assert cache.add(key, 32)
    return cache


def kept(cache):
    return "".join(key for key in "abcdefxy" if key in cache)


def test_the_longest_idle_goes_first():
    cache = filled("abc")
    assert cache.hold("a") == 0
    cache.release("a")
    assert cache.add("x", 20) and cache.hold("x") == 32 and kept(cache) == "acx"


def test_only_the_runs_in_the_new_ones_place_go():
    cache = filled("abcdef")
    cache.hold("b")
    assert cache.add("x", 64) and cache.hold("x") == 64 and kept(cache) == "abefx"


def test_held_runs_stay_and_a_refusal_costs_nothing():
    cache = filled("abc")
    cache.hold("b")
    cache.hold("b")
    cache.release("b")
    assert not cache.add("x", 33) and kept(cache) == "abc"
    cache.release("b")
    assert cache.add("x", 96) and kept(cache) == "x" and not cache.add("y", 97)
