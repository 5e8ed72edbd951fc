from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import MutableMapping
from types import MappingProxyType

import pytest
import torch

from instep.common.nested import children, leaves, map_leaves, map_tensors, spell, walk

Point = namedtuple("Point", "x y")
TREE = {"a": [1, (2, "text")], "b": {}, 3: None}


class Wrapper(MutableMapping):
    """Keeps its items in an attribute, which a shallow copy shares."""

    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def double(value):
    return 2 * value


def test_leaves_come_in_order_with_their_keys():
    assert list(leaves(TREE)) == [(("a", 0), 1), (("a", 1, 0), 2), (("a", 1, 1), "text"), ((3,), None)]
    assert list(leaves(5, keys=("root",))) == [(("root",), 5)]
    assert spell(("a", 1)) == "['a'][1]"


def test_a_container_comes_before_what_it_holds():
    assert [(keys, is_leaf) for keys, _, is_leaf in walk([[1], []])] == [
        ((), False),
        ((0,), False),
        ((0, 0), True),
        ((1,), False),
    ]


@pytest.mark.parametrize("leaf", ["ab", b"ab", {1, 2}, range(2), torch.ones(2), None])
def test_what_is_no_container(leaf):
    assert children(leaf) is None


def test_is_leaf_takes_a_container_whole():
    def is_tuple(value):
        return isinstance(value, tuple)

    assert [value for _, value in leaves(TREE, is_tuple)] == [1, (2, "text"), None]
    assert map_leaves(double, [1, (2,)], is_leaf=is_tuple) == [2, (2, 2)]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: [x],
        lambda x: (x,),
        lambda x: Point(x, [x]),
        lambda x: torch.Size([x]),
        lambda x: deque([x], maxlen=1),
        lambda x: OrderedDict(b=x, a=x),
        lambda x: defaultdict(list, a=x),
        lambda x: Counter(a=x),
        lambda x: UserDict(a=x),
        lambda x: Wrapper(a=x),
    ],
)
def test_a_container_keeps_its_type_and_the_original_is_left_alone(make):
    mapped = map_leaves(double, tree := make(3))
    assert (type(mapped), mapped, tree) == (type(tree), make(6), make(3))


def test_torchs_own_containers():
    largest = map_tensors(double, torch.tensor([1.0, 3.0]).max(0))
    assert (largest.values.item(), largest.indices.item()) == (6, 2)
    state = torch.nn.BatchNorm1d(1).state_dict()
    assert map_tensors(double, state)._metadata == state._metadata


def test_a_read_only_mapping_becomes_a_dict():
    assert map_leaves(double, MappingProxyType({"a": 1})) == {"a": 2}


def test_plain_gives_dicts_and_lists():
    mapped = map_leaves(double, OrderedDict(a=Point(1, deque([2]))), plain=True)
    assert (type(mapped), mapped) == (dict, {"a": [2, [4]]})


def test_several_trees_are_matched_by_key():
    assert map_leaves(max, {"a": [1], "b": 5}, {"b": 2, "a": (4,)}) == {"a": [4], "b": 5}


def test_map_tensors_leaves_the_rest_alone():
    assert map_tensors(torch.Tensor.tolist, [torch.ones(1), 1, "a"]) == [[1], 1, "a"]
