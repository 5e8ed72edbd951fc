"""The surfaces of masks, and the distances between them, on the host."""

from typing import Any

import numpy as np

from ...common.optional import require

# What a k-d tree costs for each search and each point, where the distance transform costs 1 for each voxel.
_COST_OF_SEARCH, _COST_OF_POINT = 10, 2


def scipy(module: str) -> Any:
    return require(f"scipy.{module}", feature="A surface distance", install="pip install 'instep[surfaces]'")


def surfaces_of(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of two masks that are not empty, within the smallest box that holds both."""
    for axis in range(first.ndim):
        others = tuple(other for other in range(first.ndim) if other != axis)
        used = np.flatnonzero(first.any(others) | second.any(others))
        box = (*[slice(None)] * axis, slice(used[0], used[-1] + 1))
        first, second = first[box], second[box]
    return _surface(first), _surface(second)


def distances(source: np.ndarray, target: np.ndarray, metric: str, spacing: np.ndarray) -> np.ndarray:
    """From each voxel of one surface to the nearest of the other, in no particular order."""
    apart = np.unravel_index(np.flatnonzero(source & ~target), source.shape)
    found = np.zeros(np.count_nonzero(source))
    if not (count := len(apart[0])):
        return found
    if metric != "euclidean":
        found[:count] = scipy("ndimage").distance_transform_cdt(~target, metric)[apart]
        return found
    is_sparse = _COST_OF_SEARCH * count + _COST_OF_POINT * np.count_nonzero(target) < target.size
    nearest = (_nearest_by_tree if is_sparse else _nearest_by_transform)(apart, target, spacing)
    # Two voxels that are equally near may round differently. So only the masks may choose the search.
    steps = ((start - end) * size for start, end, size in zip(apart, nearest, spacing, strict=True))
    found[:count] = np.sqrt(sum(step * step for step in steps))
    return found


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels that share a face with the outside. Beyond the image, all is outside."""
    core = [slice(1, -1)] * mask.ndim
    is_inside = mask[tuple(core)].copy()
    for axis in range(mask.ndim):
        for neighbours in (slice(None, -2), slice(2, None)):
            is_inside &= mask[(*core[:axis], neighbours, *core[axis + 1 :])]
    surface = mask.copy()
    surface[tuple(core)] ^= is_inside
    return surface


def _nearest_by_transform(voxels: tuple[np.ndarray, ...], target: np.ndarray, spacing: np.ndarray) -> Any:
    nearest = scipy("ndimage").distance_transform_edt(
        ~target, spacing, return_distances=False, return_indices=True
    )
    return [coordinate[voxels] for coordinate in nearest]


def _nearest_by_tree(voxels: tuple[np.ndarray, ...], target: np.ndarray, spacing: np.ndarray) -> Any:
    candidates = np.stack(np.unravel_index(np.flatnonzero(target), target.shape), 1)
    tree = scipy("spatial").KDTree(candidates * spacing, leafsize=32, balanced_tree=False)
    return candidates[tree.query(np.stack(voxels, 1) * spacing)[1]].T
