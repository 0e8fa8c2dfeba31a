import numpy as np
import pytest
from drawing import draw_boxes, draw_shape

import distfft
from distfft import Brick, Grid, LayoutError
from distfft.geometry.box import Box, with_length
from distfft.geometry.partition import Partition, grid, spread
from distfft.geometry.strides import elements_overlap
from distfft.geometry.tiling import tiling_fault


def coverage(partition):
    counts = np.zeros(partition.shape, int)
    for row in range(len(partition.owner)):
        counts[partition.box(row).slices] += 1
    return counts


@pytest.mark.parametrize("seed", range(100))
def test_tiling_check_agrees_with_counting(seed):
    rng = np.random.default_rng(seed)
    shape = draw_shape(rng, 2000)
    (boxes,) = draw_boxes(rng, shape, 1)
    assert tiling_fault(Partition.of(shape, [boxes])) is None
    victim, axis = rng.integers(len(boxes)), rng.integers(len(shape))
    lower, upper = sorted(rng.integers(shape[axis] + 1, size=2).tolist())
    boxes[victim] = Box(with_length(boxes[victim].lower, axis, lower), with_length(boxes[victim].upper, axis, upper))
    damaged = Partition.of(shape, [boxes])
    assert (tiling_fault(damaged) is None) == (coverage(damaged) == 1).all()


def test_a_gap_is_named_with_its_neighbours():
    fault = tiling_fault(Partition.of((8,), [[Box((0,), (3,))], [Box((4,), (8,))]]))
    assert fault == "no brick holds index (3,), next to brick 0 [0:3] of rank 0 and brick 0 [4:8] of rank 1"


def test_no_bricks_at_all_are_a_gap():
    assert tiling_fault(Partition.of((2, 2), [[], []])) == "no brick holds index (0, 0)"


@pytest.mark.parametrize("seed", range(100))
def test_derived_partitions_tile(seed):
    rng = np.random.default_rng(seed)
    shape, ranks = draw_shape(rng, 2000), int(rng.integers(1, 40))
    axes = rng.permutation(len(shape))[: rng.integers(len(shape)) + 1].tolist()
    cut = spread(shape, axes, ranks)
    assert (coverage(cut) == 1).all()
    assert cut.busy_ranks == min(ranks, np.prod([shape[axis] for axis in axes]))
    assert set(cut.cut_axes) <= set(axes)
    assert (coverage(cut.resized(tuple(length // 2 + 1 for length in shape))) == 1).all()
    for whole in set(range(len(shape))) - set(cut.cut_axes):
        for axis in cut.cut_axes:
            moved = cut.recut(axis, whole)
            assert (coverage(moved) == 1).all()
            assert axis not in moved.cut_axes


def test_a_grid_numbers_ranks_in_c_order_and_splits_like_array_split():
    boxes = [str(box) for rank in range(6) for box in grid((5, 4), (2, 3)).boxes_of(rank)]
    assert boxes == ["[0:3, 0:2]", "[0:3, 2:3]", "[0:3, 3:4]", "[3:5, 0:2]", "[3:5, 2:3]", "[3:5, 3:4]"]


@pytest.mark.parametrize(
    "slices", [np.s_[2:5], np.s_[..., 1:], np.s_[-3:, :, :-1], np.s_[4:99, ..., 0:0], np.s_[5:2], np.s_[...]]
)
def test_a_brick_selects_what_numpy_does(slices):
    whole = np.arange(6 * 4 * 3).reshape(6, 4, 3)
    np.testing.assert_array_equal(whole[Brick(slices).box(whole.shape).slices], whole[slices], strict=True)


@pytest.mark.parametrize("slices", [np.s_[::2], np.s_[3], np.s_[:, :, :], np.s_[0:1.5], np.s_[None], (0, 4), "all"])
def test_malformed_bricks(slices):
    with pytest.raises(LayoutError, match="brick"):
        Brick(slices).box((6, 4))


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ((2, 2), "needs 4 ranks, but there are 6"),
        ((4, -1), "multiple of 4"),
        ((-1, -1), "only once"),
        ((6,), "2 axes"),
        ((0, -1), "positive"),
        (((2, 3),), "one argument per axis"),
    ],
)
def test_malformed_grids(counts, cause):
    with pytest.raises(LayoutError, match=cause):
        Grid(*counts).resolve(2, 6)


@pytest.mark.parametrize("seed", range(5))
def test_elements_overlap_where_listing_them_says_so(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        shape, itemsize = tuple(rng.integers(0, 5, rng.integers(1, 5)).tolist()), int(rng.choice([1, 4, 16]))
        strides = tuple(rng.integers(-20 * itemsize, 20 * itemsize, len(shape)).tolist())
        offsets = np.sort(np.tensordot(strides, np.indices(shape), 1), axis=None)
        assert elements_overlap(shape, strides, itemsize) == (np.diff(offsets) < itemsize).any()


def test_half_precision_widens_in_either_byte_order():
    halves = distfft.to_half(np.array([1.5 - 2j]))
    assert distfft.from_half(halves.astype(halves.dtype.newbyteorder())).tolist() == [1.5 - 2j]
