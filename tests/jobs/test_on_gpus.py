"""Runs ranks/ and the shipped cases on each GPU back end that works here."""

import json
from functools import cache

import pytest
from launching import DISTFFT, PYTHON, ROOT, run, run_ranks, succeed
from stand_in import ACTIVE

# Open MPI tells each rank its number only once it runs. NCCL takes ranks on one GPU only as separate hosts.
AS_SEPARATE_HOSTS = ["sh", "-c", 'NCCL_HOSTID="rank$OMPI_COMM_WORLD_RANK$PMI_RANK" exec "$@"', "sh"]
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
# Every kernel is compiled by g++ on the stand-in, so fewer seeds run there.
FEW_SEEDS = ["--seeds", 4] * ACTIVE
# These do nothing on one rank that they do not do on three.
ABOUT_RANKS = "delivery", "files", "fluidfft", "moving", "mpi4py_fft", "threads", "tokens", "validation"
SOLVERS = [["taylor_green.py", 16], ["poisson_channel.py"]]
# These take thousands of passes, or millions of points.
SOLVERS += [["cahn_hilliard.py"], ["gross_pitaevskii.py"], ["free_space_poisson.py"]] * (not ACTIVE)


@cache
def fault(backend):
    program = f"from distfft.gpu.selection import gpu_fault; print(gpu_fault({backend!r}) or '', end='')"
    return succeed([PYTHON, "-c", program])


@pytest.fixture
def backend(request):
    if fault(request.param):
        how = "; tests/hip_on_cpu/run needs no GPU" * request.param.startswith("rocm")
        pytest.skip(f"no {request.param} back end here{how}")
    return request.param


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_cuda(backend, ranks, request, tmp_path):
    run_ranks(request, tmp_path, ranks, "tests/ranks", "--backend", backend, prefix=AS_SEPARATE_HOSTS, **LOOPBACK)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("transport", ["nccl", "host"])
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_cuda_without_ipc(backend, transport, ranks, request, tmp_path):
    files = [f"tests/ranks/test_{name}.py" for name in ("properties", "faults")]
    arguments, environment = (*files, "--backend", backend, "--seeds", 20), {"DISTFFT_TRANSPORT": transport, **LOOPBACK}
    run_ranks(request, tmp_path, ranks, *arguments, "-k", "not thousand", prefix=AS_SEPARATE_HOSTS, **environment)
    nas_ft = [*AS_SEPARATE_HOSTS, PYTHON, "examples/nas_ft.py", "A", "--backend", backend]
    assert "verified" in succeed(nas_ft, ranks=ranks, **environment)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("backend", ["rocm"], indirect=True)
def test_rocm(backend, ranks, request, tmp_path):
    left_out = [f"--ignore=tests/ranks/test_{name}.py" for name in ABOUT_RANKS if ranks == 1]
    run_ranks(request, tmp_path, ranks, "tests/ranks", *left_out, "--backend", backend, *FEW_SEEDS)


@pytest.mark.parametrize("backend", ["rocm"], indirect=True)
def test_generated_transforms_on_rocm(backend, request, tmp_path):
    files = [f"tests/ranks/test_{name}.py" for name in ("properties", "spectral")]
    arguments = *files, "-k", "random", "--backend", backend, *FEW_SEEDS
    run_ranks(request, tmp_path, 2, *arguments, DISTFFT_ENGINE="generated", MPICH_GPU_SUPPORT_ENABLED=0)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("backend", ["rocm-native"], indirect=True)
def test_rocm_native(backend, ranks, request, tmp_path):
    if ranks > 1 and "use backend 'rocm'" in run([*DISTFFT, "run", "--backend", backend], ranks=2)[1] and not ACTIVE:
        pytest.skip("rocFFT was built without this MPI, or the MPI is not GPU-aware")
    files = [f"tests/ranks/test_{name}.py" for name in ("native", "callbacks", "gpu_arrays", "properties")]
    files += ["tests/ranks/test_tokens.py", "tests/ranks/test_foreign.py"] * (ranks == 2)
    chosen = {3: files[:1], 4: [files[0], "-k", "test_pencils or a_double_of_each_version"]}.get(ranks, files)
    run_ranks(request, tmp_path, ranks, *chosen, "--backend", backend, *FEW_SEEDS)


@pytest.mark.parametrize("backend", ["cuda", "rocm", "rocm-native"], indirect=True)
def test_the_shipped_cases(backend, tmp_path):
    command = [*DISTFFT, "run", "-n", 2, "--backend", backend, "yaml_cases", "--json", tmp_path / "out.json"]
    _, output = run(command, seconds=900, HIP_ON_CPU_FORBID_LEAKS=1)
    assert "hip_on_cpu" not in output
    if "use backend 'rocm'" in output and not ACTIVE:
        pytest.skip("rocFFT was built without this MPI, or the MPI is not GPU-aware")
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results) >= len(list((ROOT / "yaml_cases").glob("*.yaml")))
    ran = [result for result in results if ACTIVE or "but the rank sees" not in (result.get("message") or "")]
    assert {(result["status"], result["backend"]) for result in ran} == {("passed", backend)}, output


STRICT_CASES = """
name: plain
shape: [8, 6]
---
name: four axes
shape: [4, 2, 2, 2]
---
name: undeclared
shape: [8, 6]
input: {load: {source: twice.hip, symbol: twice}}
---
name: declared
shape: [8, 6]
input: {load: {source: twice.hip, symbol: twice, elementwise: true}}
"""


@pytest.mark.parametrize("backend", ["rocm-native"], indirect=True)
def test_results_say_who_did_the_work_and_strict_allows_only_rocfft(backend, tmp_path):
    (tmp_path / "cases.yaml").write_text(STRICT_CASES)
    (tmp_path / "twice.hip").write_text(
        "__device__ Tdata twice(Tdata* x, size_t at, void*, void*) { return x[at] + x[at]; }"
    )

    def results(*options):
        run([*DISTFFT, "run", "--backend", backend, tmp_path / "cases.yaml", "--json", tmp_path / "out.json", *options])
        return json.loads((tmp_path / "out.json").read_text())

    lax, strict = results(), results("--strict")
    workers = [(result["status"], result["transformed_by"], result["callbacks_by"]) for result in lax]
    assert workers[:3] == [("passed", "rocFFT", None), ("passed", "distfft", None), ("passed", "rocFFT", "distfft")]
    assert [result["status"] for result in strict[:3]] == ["passed", "error", "error"]
    assert "at most 3 dimensions" in strict[1]["message"]
    assert "not declared elementwise" in strict[2]["message"]
    if workers[3] == ("passed", "rocFFT", "rocFFT"):
        assert strict[3]["status"] == "passed"
    else:
        assert "applies a callback once for each stage" in strict[3]["message"]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("backend", ["cuda", "rocm"], indirect=True)
def test_nas_ft(backend, ranks):
    if ACTIVE and ranks != 2:
        pytest.skip("once is enough on the stand-in")
    size = "S" if ACTIVE else "A"
    output = succeed([PYTHON, "examples/nas_ft.py", size, "--backend", backend], ranks=ranks)
    assert f"class {size} on {ranks} ranks: verified" in output


@pytest.mark.parametrize("example", SOLVERS, ids=str)
@pytest.mark.parametrize("backend", ["cuda", "rocm"], indirect=True)
def test_solvers(backend, example):
    assert "verified" in succeed([PYTHON, *example, "--backend", backend], ranks=2, cwd=ROOT / "examples")


@pytest.mark.parametrize("backend", ["cuda", "rocm"], indirect=True)
def test_eight_ranks_fill_one_empty_cache(backend, tmp_path):
    succeed([*DISTFFT, "run", "--backend", backend, "yaml_cases/minimal.yaml"], ranks=8, DISTFFT_CACHE_DIR=tmp_path)
    assert {file.suffix for file in tmp_path.iterdir()} == {".code"}
