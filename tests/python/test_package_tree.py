"""retensor.tree, beside PyTorch's pytree and optree."""

import collections
import dataclasses
import gc
import pickle
import sys
import weakref

import optree
import pytest
from hypothesis import given
from hypothesis import strategies as st
from retensor import tree

Pair = collections.namedtuple("Pair", "left right")


def containers(children):
    dicts = st.dictionaries(st.text("abc", max_size=2), children, max_size=3)
    return st.one_of(
        st.lists(children, max_size=3),
        st.lists(children, max_size=3).map(tuple),
        st.builds(Pair, children, children),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(lambda items: collections.defaultdict(list, items)),
    )


@given(st.recursive(st.none() | st.integers(0, 9), containers, max_leaves=20))
def test_agrees_with_optree(nested):
    with optree.dict_insertion_ordered(True, namespace="ordered"):
        wanted_leaves = optree.tree_leaves(nested, namespace="ordered")
        wanted_map = optree.tree_map(pow, nested, nested, namespace="ordered")
    leaves, structure = tree.flatten(nested)
    assert leaves == wanted_leaves
    assert structure.num_leaves == len(leaves)
    assert repr(tree.unflatten(structure, leaves)) == repr(nested)
    assert repr(tree.map(pow, nested, nested)) == repr(wanted_map)
    assert {structure: 1}[tree.flatten(wanted_map)[1]] == 1


def test_structures_differ_by_type_key_and_shape():
    trees = [[1, 2], (1, 2), Pair(1, 2), {"a": 1, "b": 2}, {"b": 1, "a": 2}, [1, None], [[1], 2]]
    assert len({tree.flatten(item)[1] for item in trees}) == len(trees)


def test_a_structure_is_pickled():
    structure = tree.flatten({"b": [1, None], "a": ((), 2)})[1]
    assert pickle.loads(pickle.dumps(structure)).unflatten("xy") == {
        "b": ["x", None],
        "a": ((), "y"),
    }


def test_holes():
    leaves, skeleton = tree.flatten_with_holes(("a", ("b", None)), ["p"])
    assert (leaves, skeleton) == (("a", "b", "p"), (tree.HOLE, (tree.HOLE, None)))
    assert tree.unflatten(skeleton, [1, 2]) == (1, (2, None))
    for wrong in ([1], [1, 2, 3]):
        with pytest.raises(ValueError, match=f"has 2 leaves, but {len(wrong)} were"):
            tree.unflatten(skeleton, wrong)


def test_map_matches_dicts_by_key_and_says_where_trees_differ():
    assert tree.map(pow, {"a": 2, "b": [3]}, {"b": [2], "a": 3}) == {"a": 8, "b": [9]}
    for other, message in [({"a": [1, (2,)]}, r"\['a'\]\[1\]: int and tuple"), ({"b": 1}, "only")]:
        with pytest.raises(ValueError, match=message):
            tree.map(pytest.fail, {"a": [1, 2]}, other)


def test_dataclasses_subclasses_and_registered_classes():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Batch:
        x: object
        y: object = dataclasses.field(init=False, default=5)

    class Row(list):
        pass

    class Box:
        def __init__(self, label, item):
            self.label, self.item = label, item

    assert len(tree.flatten([Box("", [1, 2])])[0]) == 1
    tree.register(Box, lambda box: ([box.item], box.label), lambda label, kids: Box(label, *kids))
    state = collections.OrderedDict(w=Row([Batch(1), Box("b", 2)]))
    state._metadata = "kept"
    result = tree.map(lambda leaf: -leaf, state)
    batch, box = result["w"]
    assert (result._metadata, type(result["w"]), batch.x, batch.y) == ("kept", Row, -1, -5)
    assert (box.label, box.item) == ("b", -2)
    with pytest.raises(ValueError, match="'a' and 'b'"):
        tree.map(max, Box("a", 1), Box("b", 1))
    with pytest.raises(ValueError, match="already"):
        tree.register(Box, None, None)


def test_cycles_depth_and_changing_containers_are_refused():
    cycle = {"a": []}
    cycle["a"].append(cycle)
    with pytest.raises(ValueError, match="cycle"):
        tree.flatten(cycle)
    shared = [1]
    assert tree.flatten([shared, shared])[0] == [1, 1]
    deep = []
    for _ in range(2000):
        deep = [deep]
    with pytest.raises(RecursionError):
        tree.flatten(deep)
    for victim in ([1, 2], {"a": 1, "b": 2}):
        with pytest.raises(RuntimeError, match="changed size"):
            tree.flatten(victim, lambda node, victim=victim: node == 1 and victim.clear())


def test_no_reference_is_leaked():
    class Key:
        pass

    key, leaf = Key(), object()
    before = sys.getrefcount(leaf)
    key.structure = tree.flatten({key: Pair(leaf, [leaf])})[1]
    tree.unflatten(key.structure, [leaf, leaf])
    watcher = weakref.ref(key)
    del key
    gc.collect()
    assert (watcher(), sys.getrefcount(leaf)) == (None, before)
