"""What is made of the errors of CUDA, NCCL and ROCm, in a session and from a script's stderr."""

import traceback

import pytest

from snaplaunch.runs.failures import ADVICE, DataError, FailureKind
from snaplaunch.training import diagnosis
from tests.job.test_verdict import ECHO, exits, raises, verdict

HINTS = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
COUNTING = "Unexpected error from cudaGetDeviceCount(). Error "
ECC, ASSERT = "uncorrectable ECC error encountered", "device-side assert triggered"
TIMEOUT = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)"


def cuda(text):
    return f"CUDA error: {text}{HINTS}", text


def nccl(text):
    return (
        "DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error, NCCL version "
        f"2.20.5\nncclSystemError: System call failed.\nLast error:\n{text}"
    ), text


def alone(text):
    return text, text


HARDWARE = [
    cuda(ECC),
    cuda("uncorrectable NVLink error detected during the execution"),
    cuda("Invalid access of peer GPU memory over nvlink or a hardware error"),
    cuda("unspecified launch failure"),
    cuda("CUDA-capable device(s) is/are busy or unavailable"),
    cuda("no CUDA-capable device is detected"),
    cuda("unknown error"),
    alone("CUDA driver initialization failed, you might not have a CUDA gpu."),
    alone("CUDA unknown error - this may be due to an incorrectly set up environment"),
    alone("No CUDA GPUs are available"),
    alone("Found no NVIDIA driver on your system."),
    alone("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"),
    alone(f"{COUNTING}802: system not yet initialized"),
    alone(f"{COUNTING}101: invalid device ordinal"),
    alone("No HIP GPUs are available"),
    alone("HIP error: no ROCm-capable device is detected"),
    alone(f"HIP error: {ECC}"),
    nccl(f"Cuda failure '{ECC}'"),
    nccl("Cuda failure 999 'unknown error'"),
    nccl("nvmlInit_v2() failed: Driver/library version mismatch"),
    nccl("nvmlDeviceGetHandleByIndex(0) failed: Unknown Error"),
]
SETUP = [
    alone("Torch not compiled with CUDA enabled"),
    alone("Distributed package doesn't have NCCL built in"),
    alone("The NVIDIA driver on your system is too old (found version 11040)."),
    alone(f"{COUNTING}804: forward compatibility was attempted on non supported HW"),
    alone(f"{COUNTING}803: system has unsupported display driver / cuda driver combination"),
    cuda("no kernel image is available for execution on the device"),
    nccl("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"),
    nccl("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 10"),
]
CODE = [
    cuda(ASSERT),
    cuda("an illegal memory access was encountered"),
    cuda("misaligned address"),
    nccl(f"Cuda failure 710 '{ASSERT}'"),
    nccl("Cuda failure 700 'an illegal memory access was encountered'"),
]
NO_MEMORY = [
    nccl("Failed to CUDA calloc 6291456 bytes"),
    nccl("Failed to CUDA calloc async 608 bytes"),
    nccl("Failed to CUDA host alloc 4194304 bytes"),
    alone("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    alone("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    alone("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    alone("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`"),
    alone("cuFFT error: CUFFT_ALLOC_FAILED"),
]
PHASES = [diagnosis.SETUP, diagnosis.DATA, diagnosis.MODEL, diagnosis.TRAINING, diagnosis.METRIC]


def raised(error, during=None):
    try:
        try:
            raise during or error
        except Exception:
            raise error  # noqa: B904 (as a `finally` would)
    except Exception as caught:
        return caught


def printed(error):
    return "".join(traceback.format_exception(error))


def aborted(text):
    """The end of a process whose watchdog has met this error, with a C++ stack for each throw."""
    frames = "".join(
        f"frame #{n}: <unknown function> + 0xdc253 (in libc10.so)\n" for n in range(12)
    )
    stack = f"\nException raised from run at ProcessGroupNCCL.cpp:632:\n{frames}"
    return (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "
        f"[PG 1 Rank 1] Process group watchdog thread terminated with exception: {text}{stack * 2}"
    )


def in_phase(phase, error):
    with pytest.raises(diagnosis.Blamed) as caught, phase:
        raise error
    return diagnosis.describe(caught.value, 1)


def from_script(code, stderr):
    """The verdict on rank 1, whose peer has noticed the loss first."""
    return verdict([raises("node", ECHO, time=0), exits(code, stderr=stderr)]).failure


def by_every_route(text):
    error = raised(RuntimeError(text))
    echo = raised(RuntimeError("NCCL communicator was aborted"), during=RuntimeError(text))
    from_torchrun = printed(raised(RuntimeError("ChildFailedError: train.py FAILED")))
    return [
        *(in_phase(phase, RuntimeError(text)) for phase in PHASES),
        diagnosis.describe(error, 1),
        diagnosis.describe(echo, 1),
        from_script(1, printed(error)),
        from_script(1, printed(echo)),
        from_script(1, printed(error) + from_torchrun),
        from_script(1, text),
        from_script(-6, aborted(text)),
        from_script(134, aborted(text)),
        from_script(1, aborted(text) + from_torchrun),
    ]


@pytest.mark.parametrize(("text", "cause"), HARDWARE)
def test_a_broken_gpu_is_the_nodes_fault(text, cause):
    for failure in by_every_route(text):
        assert (failure.kind, failure.is_of_hardware, failure.is_consequence) == (
            "node",
            True,
            False,
        )
        assert cause in failure.headline
        assert "its administrator" in failure.advice


@pytest.mark.parametrize(("text", "cause"), SETUP)
def test_a_wrong_build_or_a_shared_gpu_is_a_matter_of_setup(text, cause):
    for failure in by_every_route(text):
        assert (failure.kind, failure.is_of_hardware) == ("setup", False)
        assert cause in failure.headline
        assert failure.advice not in ADVICE.values()


@pytest.mark.parametrize(("text", "cause"), CODE)
def test_a_bad_kernel_is_the_codes_fault(text, cause):
    failures = by_every_route(text)
    kinds = [phase.kind for phase in PHASES]
    assert [each.kind for each in failures] == kinds + ["error"] * (len(failures) - len(kinds))
    for failure in failures:
        assert cause in failure.headline
        assert "CUDA_LAUNCH_BLOCKING" in failure.advice


@pytest.mark.parametrize(("text", "cause"), NO_MEMORY)
def test_a_library_that_cannot_allocate_is_out_of_memory(text, cause):
    for failure in by_every_route(text):
        assert (failure.kind, failure.is_of_hardware) == ("oom", False)
        assert cause in failure.headline


def test_a_typed_error_stands_unless_a_broken_gpu_caused_it():
    own, wrapped = raised(DataError("torn")), raised(DataError("torn"))
    wrapped.__cause__ = raised(RuntimeError(f"CUDA error: {ECC}"))
    for error, kind in ((own, "data"), (wrapped, "node")):
        assert diagnosis.describe(error, 1).kind == from_script(1, printed(error)).kind == kind


def test_a_data_sets_dropped_connection_is_no_peers():
    assert in_phase(diagnosis.DATA, OSError("Connection reset by peer")).kind == "data"


WARNS = "cuda/__init__.py:174: UserWarning: CUDA initialization: "
NO_GPUS = printed(
    raised(ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"))
)
BUG = printed(raised(KeyError("x")))
DUMP = "Fatal Python error: Aborted\n" + '  File "train.py", line 1 in main\n' * 30


@pytest.mark.parametrize(
    ("code", "stderr", "kind", "start"),
    [
        (-6, aborted(cuda(ECC)[0]), "node", f"CUDA error: {ECC}"),
        (-6, aborted(nccl("Cuda failure 2 'out of memory'")[0]), "oom", "Cuda failure 2"),
        (-6, f"  what():  CUDA error: {ECC}{HINTS}{DUMP}", "node", f"CUDA error: {ECC}"),
        (-6, f"HW Exception by GPU node-4 reason :GPU Hang\n{DUMP}", "node", "HW Exception"),
        (-6, f"Memory access fault by GPU node-2\n{DUMP}", "error", "Memory access fault"),
        (-6, f"E: {ASSERT}\n{aborted('unspecified launch failure')}", "error", f"E: {ASSERT}"),
        (1, f"{WARNS}The NVIDIA driver on your system is too old\n{NO_GPUS}", "setup", WARNS),
        (1, f"{WARNS}CUDA unknown error\n{BUG}", "error", "KeyError"),
        (1, f"{WARNS}CUDA unknown error\nno such flag", "error", "exited with 1: no such"),
        (1, NO_GPUS + BUG, "error", "KeyError"),
    ],
    ids=range(10),
)
def test_the_cause_is_found_among_a_scripts_last_words(code, stderr, kind, start):
    failure = from_script(code, stderr)
    assert (failure.kind, failure.rank, failure.message[: len(start)]) == (kind, 1, start)


@pytest.mark.parametrize(("text", "cause"), [alone(TIMEOUT), nccl("socketProgress: closed")])
def test_a_watchdog_that_misses_a_peer_gives_way_to_that_peers_failure(text, cause):
    watchdog = exits(-6, stderr=aborted(text))
    by_itself = verdict([watchdog]).failure
    assert (by_itself.kind, by_itself.is_of_hardware) == (FailureKind.NODE, False)
    assert by_itself.message.startswith(cause)
    assert verdict([watchdog, raises("data", "torn", time=9)]).failure.message == "torn"
