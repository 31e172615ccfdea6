import collections

from tedsl.driver.pytree import flatten, leaf_names, unflatten

Pair = collections.namedtuple("Pair", "low high")


def test_a_nest_is_rebuilt_around_new_leaves_which_are_named_by_their_path():
    leaves = []
    structure = flatten({"b": [1, (2,)], "a": Pair(3, None), "c": {}}, leaves)
    assert leaves == [1, 2, 3, None]
    rebuilt = unflatten(structure, "wxyz")
    assert rebuilt == {"b": ["w", ("x",)], "a": ("y", "z"), "c": {}} and rebuilt["a"].high == "z"
    assert list(leaf_names(structure, "t")) == ["t.b.0", "t.b.1.0", "t.a.low", "t.a.high"]
