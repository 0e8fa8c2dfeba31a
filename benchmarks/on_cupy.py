"""Solvers as a careful user of CuPy writes them: cuFFT's plans on arrays that are made once, and one kernel between
any two transforms. Modes beyond the 2/3 rule are zeros, which the kernels write but never read.
"""

import cupy as cp
import numpy as np
from cupy.cuda.cufft import CUFFT_FORWARD, CUFFT_INVERSE
from cupyx.scipy.fft import get_fft_plan


class Transform:
    """Unscaled, from one array with a leading axis of fields to another. cuFFT takes all fields at once, or each."""

    def __init__(self, source, target, direction: int, batched: bool) -> None:
        self._pairs = [(source, target)] if batched else list(zip(source[:, None], target[:, None], strict=True))
        kind = "2".join("C" if each.dtype.kind == "c" else "R" for each in (source, target))
        shape, axes = (source if kind == "R2C" else target).shape[1:], tuple(range(1, source.ndim))
        self._plan, self._direction = get_fft_plan(self._pairs[0][0], shape, axes, kind), direction

    def __call__(self) -> None:
        for source, target in self._pairs:
            self._plan.fft(source, target, self._direction)


def kernel(parameters: str, count: int, body: str, **constants):
    """Returns what runs the body for each `i` below `COUNT`. `wave(j)` is the wave number of an index."""
    source = "".join(f"#define {name} {value!r}\n" for name, value in {"COUNT": count, **constants}.items())
    source += f"""#include <cupy/complex.cuh>
    typedef complex<double> Z;
    #define I Z(0, 1)
    #define wave(j) double(2 * (j) < N ? int(j) : int(j) - N)
    #define kept(k) (3 * fabs(k) < N)
    #define each(c) _Pragma("unroll") for (long long c = 0; c < 3; c++)
    extern "C" __global__ void run({parameters.replace("*", "* __restrict__")}) {{
        unsigned i = blockIdx.x * 256 + threadIdx.x;
        if (i >= COUNT) return;
        {body}
    }}"""
    compiled = cp.RawKernel(source, "run")
    return lambda *arguments: compiled((-(-count // 256),), (256,), arguments)


CROSS = """
    double u[3], w[3];
    each(c) u[c] = fields[i + c * COUNT], w[c] = fields[i + (c + 3) * COUNT];
    each(c) fields[i + c * COUNT] = u[(c + 1) % 3] * w[(c + 2) % 3] - u[(c + 2) % 3] * w[(c + 1) % 3];
"""
# Ends a stage of Runge-Kutta, and leaves the next one's velocity and vorticity in `work`. Stage -1 does only that.
UPDATE = """
    const unsigned half = N / 2 + 1;
    const double k[] = {wave(i / half / N), wave(i / half % N), double(i % half)};
    Z u[3] = {};
    if (kept(k[0]) && kept(k[1]) && kept(k[2])) {
        double square = k[0] * k[0] + k[1] * k[1] + k[2] * k[2];
        Z force[3], pressure = 0;
        each(c) u[c] = STAGE > 0 ? now[i + c * COUNT] : start[i + c * COUNT];
        if (STAGE >= 0) {
            each(c) force[c] = work[i + c * COUNT] * (1.0 / N / N / N), pressure += k[c] * force[c];
            pressure *= 1 / fmax(square, 1.0);
            each(c) {
                long long at = i + c * COUNT;
                Z slope = force[c] - k[c] * pressure - VISCOSITY * square * u[c];
                Z sum = (STAGE ? total[at] : u[c]) + STEP / (STAGE % 3 ? 3 : 6) * slope;
                if (STAGE == 3) u[c] = start[at] = sum;
                else total[at] = sum, u[c] = now[at] = start[at] + STEP / (STAGE < 2 ? 2 : 1) * slope;
            }
        }
    }
    each(c) {
        work[i + c * COUNT] = u[c];
        work[i + (c + 3) * COUNT] = I * (k[(c + 1) % 3] * u[(c + 2) % 3] - k[(c + 2) % 3] * u[(c + 1) % 3]);
    }
"""


class Vortex:
    """The equations and the time steps of examples/taylor_green.py."""

    def __init__(self, length: int, viscosity: float, step: float, batched: bool) -> None:
        modes = length, length, length // 2 + 1
        self._fields, work = cp.zeros((6, *(length,) * 3)), cp.zeros((6, *modes), complex)
        self._arrays = work, *(cp.zeros((3, *modes), complex) for _ in range(3))
        self._inverse = Transform(work, self._fields, CUFFT_INVERSE, batched)
        self._forward = Transform(self._fields[:3], work[:3], CUFFT_FORWARD, batched)
        self._cross = kernel("double* fields", length**3, CROSS)
        constants = {"N": length, "VISCOSITY": viscosity, "STEP": step}
        begin, *self._updates = (
            kernel("Z* work, Z* start, Z* now, Z* total", work[0].size, UPDATE, STAGE=stage, **constants)
            for stage in range(-1, 4)
        )
        x, y, z = cp.ix_(*[cp.arange(length) * (2 * np.pi / length)] * 3)
        cp.multiply(cp.sin(x) * cp.cos(y), cp.cos(z), out=self._fields[0])
        cp.multiply(-cp.cos(x) * cp.sin(y), cp.cos(z), out=self._fields[1])
        self._forward()
        cp.divide(work[:3], length**3, out=self._arrays[1])
        begin(*self._arrays)

    def step(self) -> None:
        for update in self._updates:
            self._inverse()
            self._cross(self._fields)
            self._forward()
            update(*self._arrays)

    @property
    def state(self):
        return self._arrays[1]


PLANE = (
    "const double kx = wave(i / (N / 2 + 1)), ky = i % (N / 2 + 1), square = kx * kx + ky * ky, scale = 1.0 / N / N;"
)
# For each equation: the fields that it takes to space, their product, the new state, and those fields' spectra.
EQUATIONS = {
    "Cahn-Hilliard": (
        1,
        "double c = fields[i]; fields[i] = c * c * c - c;",
        "u = (state[i] - STEP * square * scale * work[i]) / (1 + STEP * square * square);",
        "work[i] = u;",
    ),
    "vorticity": (
        4,
        "fields[i] = fields[i] * fields[i + COUNT] - fields[i + 2 * COUNT] * fields[i + 3 * COUNT];",
        "u = exp(-STEP * square) * (state[i] - STEP * scale * work[i]);",
        """Z psi = u * (1 / fmax(square, 1.0));
        work[i] = I * ky * psi, work[i + COUNT] = I * kx * u;
        work[i + 2 * COUNT] = I * kx * psi, work[i + 3 * COUNT] = I * ky * u;""",
    ),
}


class Plane:
    """One of `EQUATIONS` in two dimensions, from a spectrum."""

    def __init__(self, name: str, start, step: float) -> None:
        (count, product, update, spectra), length = EQUATIONS[name], len(start)
        self.state, self._fields = cp.array(start), cp.empty((count, length, length))
        self._work = cp.empty((count, *start.shape), complex)
        self._inverse = Transform(self._work, self._fields, CUFFT_INVERSE, batched=True)
        self._forward = Transform(self._fields[:1], self._work[:1], CUFFT_FORWARD, batched=True)
        self._product = kernel("double* fields", length**2, product)
        bodies = (
            f"{PLANE} Z u = 0; if (kept(kx) && kept(ky)) {{ {new} }} {spectra}"
            for new in ("u = state[i];", f"{update} state[i] = u;")
        )
        begin, self._update = (kernel("Z* work, Z* state", start.size, body, N=length, STEP=step) for body in bodies)
        begin(self._work, self.state)

    def step(self) -> None:
        self._inverse()
        self._product(self._fields)
        self._forward()
        self._update(self._work, self.state)


KICK = """
    double square = 0, sine, cosine;
    for (unsigned axis = 0, rest = i; axis < AXES; axis++, rest /= N) {
        double x = rest % N * (2 * PI / N) - PI;
        square += x * x;
    }
    Z value = psi[i] * SCALE;
    sincos(-STEP / 2 * (square / 2 + norm(value)), &sine, &cosine);
    psi[i] = value * Z(cosine, sine);
"""
DRIFT = """
    double square = 0, sine, cosine;
    for (unsigned axis = 0, rest = i; axis < AXES; axis++, rest /= N) square += wave(rest % N) * wave(rest % N);
    sincos(-STEP / 2 * square, &sine, &cosine);
    psi[i] *= Z(cosine, sine);
"""


class Condensate:
    """The Gross-Pitaevskii equation in a harmonic trap, by split steps in place. Each step ends with half a kick."""

    def __init__(self, start, step: float) -> None:
        self.state = cp.array(start)
        both = self.state[None], self.state[None]
        self._forward, self._inverse = (Transform(*both, each, True) for each in (CUFFT_FORWARD, CUFFT_INVERSE))
        constants = {"N": len(start), "AXES": start.ndim, "STEP": step, "PI": np.pi}
        self._first, self._drift, self._last = (
            kernel("Z* psi", start.size, body, SCALE=scale, **constants)
            for body, scale in ((KICK, 1.0), (DRIFT, 1.0), (KICK, 1 / start.size))
        )

    def step(self) -> None:
        self._first(self.state)
        self._forward()
        self._drift(self.state)
        self._inverse()
        self._last(self.state)
