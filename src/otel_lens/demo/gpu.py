"""A training loop that spends its time on copies to a GPU. It calls NVIDIA's driver API directly."""

import ctypes
import time

_BATCH = 64 << 20
_SECONDS = 4


def copying(faulty: bool) -> None:
    """Copies a batch to the GPU at every step, or only once if not `faulty`. Raises OSError with no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise OSError("there is no NVIDIA driver") from None

    def call(name: str, *arguments: object) -> None:
        if code := driver[name](*arguments):
            raise OSError(f"there is no usable NVIDIA GPU: {name} gave CUDA error {code}")

    device, context, on_gpu = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(on_gpu), ctypes.c_size_t(_BATCH))
    batch, first, end = b"\1" * _BATCH, True, time.monotonic() + _SECONDS
    while (began := time.monotonic()) < end:
        if faulty or first:
            call("cuMemcpyHtoD_v2", on_gpu, batch, ctypes.c_size_t(_BATCH))
        first = False
        # The sleep stands for the rest of the step, which takes half as long as the copy.
        time.sleep(0.5 * (time.monotonic() - began) if faulty else 0.1)
