import numpy as np
import pytest
from drawing import draw_values
from holding import assert_holds, parts

import distfft
from distfft import Brick, Callback, CallbackConflictError, CallbackError, Position

pytestmark = pytest.mark.mpi
WHOLE = draw_values(np.random.default_rng(3), (9, 8), complex)


def times(value, at, data):
    return value * data["s"]


def plus(value, at, data):
    return value + data["s"]


@pytest.fixture
def fft(comm, devices):
    """The last rank has three bricks, on devices 1, 0 and 1."""
    if devices < 2:
        pytest.skip("needs two GPUs")
    bricks = [Brick(np.s_[:2], 1), Brick(np.s_[2:5], 0), Brick(np.s_[5:], 1)] if comm.rank == comm.size - 1 else []
    with distfft.plan(WHOLE.shape, complex, space=bricks) as fft:
        yield fft


def own(fft, entries):
    return entries if fft.space.bricks else []


def test_one_callback_gets_an_entry_and_data_for_each_device(fft):
    entries = fft.callback_map(load=Callback(times, {"s": 2}), store=plus)
    assert list(entries) == own(fft, [0, 1])
    for entry in entries.values():
        assert (entry.load_fn, entry.load_data, entry.store_fn, entry.store_data) == (times, {"s": 2}, plus, None)
    assert len({id(entry.load_data) for entry in entries.values()}) == len(entries)
    assert fft.callback_map() == {}


def test_a_list_is_folded_by_device_and_serves_all_its_bricks(fft, engine):
    load = own(fft, [Callback(None, {"s": 2}), None, times])
    store = own(fft, [None, Callback(plus, {"s": 5}), None])
    entries = fft.callback_map(load, store)
    found = {device: (entry.load_fn, entry.load_data, entry.store_fn) for device, entry in entries.items()}
    assert found == dict(own(fft, [(0, (None, None, plus)), (1, (times, {"s": 2}, None))]))
    expected = np.fft.fftn(WHOLE * np.array([2, 2, 1, 1, 1, 2, 2, 2, 2])[:, None])
    expected[2:5] += 5
    assert_holds(fft.spectrum, fft.forward(parts(fft.space, WHOLE), load=load, store=store), expected)


@pytest.mark.parametrize("direction", ["load", "store"])
@pytest.mark.parametrize(
    "entries",
    [
        [times, None, plus],
        [times, None, times],
        [Callback(times, {"s": 1}), None, Callback(None, {"s": 2})],
        [Callback(None, {"s": np.ones(3)}), None, Callback(None, {"s": np.ones(4)})],
    ],
)
def test_conflicts(comm, fft, direction, entries):
    message = rf"^Conflicting {direction} callbacks for device 1 on rank {comm.size - 1}: brick 0 \[0:2.* brick 2 \[5:9"
    for call in fft.callback_map, lambda **callbacks: fft.forward(parts(fft.space, WHOLE), **callbacks):
        with pytest.raises(CallbackConflictError, match=message):
            call(**{direction: own(fft, entries)})


def test_equal_data_does_not_conflict(fft):
    load = [Callback(times, {"s": np.array([1, np.nan])}), None, Callback(None, {"s": np.array([1, np.nan])})]
    assert [entry.load_fn for entry in fft.callback_map(own(fft, load)).values()] == own(fft, [times])


def test_the_inverse_loads_the_spectrums_bricks(comm, devices):
    if devices < 4:
        pytest.skip("needs four GPUs")
    mine = [] if comm.rank else [Brick(np.s_[:4], 2), Brick(np.s_[4:], 3)]
    with distfft.plan((9, 8), float, spectrum=mine) as fft:
        entries = fft.callback_map(load=times, store=plus, inverse=True)
    assert [device for device, entry in entries.items() if entry.load_fn] == [brick.device for brick in mine]
    assert entries[fft.space.bricks[0].device].store_fn is plus


def test_a_table_per_brick(fft, engine):
    weights = np.arange(72.0).reshape(9, 8)

    def weigh(value, at, data):
        return value * data["w"][at.local]

    tables = parts(fft.space, weights)
    result = fft.forward(parts(fft.space, WHOLE), load=Callback(weigh, {"w": tables}))
    assert_holds(fft.spectrum, result, np.fft.fftn(WHOLE * weights))
    with pytest.raises(CallbackError, match="lists 2 tables, but needs one for each of 3 bricks"):
        fft.forward(parts(fft.space, WHOLE), load=Callback(weigh, {"w": tables[:2]}))


def test_the_order_is_load_transform_scale_store(engine):
    with distfft.plan(WHOLE.shape, complex, norm="forward") as fft:
        result = fft.forward(
            parts(fft.space, WHOLE), scale=3, load=Callback(plus, {"s": 1}), store=Callback(plus, {"s": 2})
        )
        assert_holds(fft.spectrum, result, 3 * np.fft.fftn(WHOLE + 1, norm="forward") + 2)


def test_values_are_never_stale():
    table, factor = np.ones(8), 1.0
    callback = Callback(lambda value, at, data: value * factor * data["w"][at.index[1]], {"w": table})
    with distfft.plan(WHOLE.shape, complex) as fft:
        x, y = parts(fft.space, WHOLE), fft.spectrum.empty()
        for factor in 1.0, 2.5, -4.0:
            table += np.arange(8)
            assert_holds(fft.spectrum, fft.forward(x, y, load=callback), np.fft.fftn(WHOLE * factor * table))


GAIN, SETTINGS = 1.0, {"gain": 1.0}


def test_repeated_calls_see_every_new_value(monkeypatch):
    class Options:
        e = 1.0  # a name that NumPy's module has too

    def by_default(value, at, data, gain=1.0):
        return value * gain

    gain, data = 1.0, {"s": 1.0}
    callbacks = [
        lambda value, at, data: value * GAIN,
        lambda value, at, data: value * SETTINGS["gain"],
        lambda value, at, data: value * gain,
        lambda value, at, data: value * Options.e,
        by_default,
        Callback(times, data),
    ]
    with distfft.plan(WHOLE.shape, complex) as fft:
        x, y = fft.space.scatter(WHOLE), fft.spectrum.empty()
        for gain in [2.0] * 3 + [-3.0, 2.0, -2.0, -2.0, 2]:
            monkeypatch.setitem(globals(), "GAIN", gain)
            monkeypatch.setitem(SETTINGS, "gain", gain)
            Options.e, by_default.__defaults__, data["s"] = gain, (gain,), gain
            signed = Callback(lambda value, at, data: value * np.copysign(2, data["zero"]), {"zero": 0.0 * gain})
            for callback, factor in [*((each, gain) for each in callbacks), (signed, 2 * np.sign(gain)), (None, 1)]:
                assert_holds(fft.spectrum, fft.forward(x, y, store=callback), factor * np.fft.fftn(WHOLE))


def test_a_table_that_the_result_overwrites():
    def add_mirror(value, at, data):
        return value + data["old"][at.local[0], 7 - at.local[1]]

    with distfft.plan(WHOLE.shape, complex) as fft:
        x = fft.space.scatter(WHOLE)
        fft.forward(x, x, store=Callback(add_mirror, {"old": x}))
        assert_holds(fft.spectrum, x, np.fft.fftn(WHOLE) + WHOLE[:, ::-1])


def test_mistakes_of_one_rank_are_errors_on_all(comm):
    rng = np.random.default_rng(0)

    def count(value, at, data):
        data["n"] += 1
        return value

    mistakes = {
        "impure": lambda value, at, data: value * np.exp(2j * np.pi * rng.random()),
        "read-only": Callback(count, {"n": 0}),
        "negative integer power": lambda value, at, data: value * 2 ** -at.index[1],
        "masked": Callback(lambda value, at, data: data["w"][at.index[1]], {"w": np.ma.masked_equal(range(8), 3)}),
    }
    with distfft.plan(WHOLE.shape, complex) as fft:
        x = fft.space.scatter(WHOLE)
        for message, mistake in mistakes.items():
            with pytest.raises(CallbackError, match=message):
                fft.forward(x, load=mistake if comm.rank == 0 else None)
        assert_holds(fft.spectrum, fft.forward(x), np.fft.fftn(WHOLE))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 7, 22), np.complex64), ((21, 34), np.complex128), ((70000,), np.complex128)]
)
def test_positions_and_tables_along_every_axis(shape, dtype):
    def weigh(value, at, data):
        tables = sum(w[i] + w[k] * w[-i] for w, i, k in zip(data["w"], at.index, at.freq, strict=True))
        return value * tables * np.exp(-np.linalg.norm(at.freq, axis=0) / max(shape)) + np.cos(at.index[-1]) ** 3

    rng, index = np.random.default_rng(5), np.indices(shape)
    whole, data = draw_values(rng, shape, dtype), {"w": tuple(rng.random(length) for length in shape)}
    at = Position(index, [np.where(2 * i < length, i, i - length) for i, length in zip(index, shape, strict=True)], ())
    with distfft.plan(shape, dtype) as fft:
        result = fft.forward(fft.space.scatter(whole), load=Callback(weigh, data), store=Callback(weigh, data))
        assert_holds(fft.spectrum, result, weigh(np.fft.fftn(weigh(whole, at, data)), at, data).astype(dtype))
