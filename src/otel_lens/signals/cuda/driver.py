"""What is particular to NVIDIA's library: its symbols, its prologue and its error codes."""

import os
import platform
import re
from collections.abc import Collection
from typing import BinaryIO

from otel_lens.workload import functions
from otel_lens.workload.exits import Exits

#: Most functions also have a variant that uses the per-thread default stream.
_STREAM_SUFFIXES = ("", "_ptsz", "_ptds")
#: `cmpl $0x321cba00, flag(%rip)`, a short or near `je` that is taken once the driver has shut down, and then
#: `push %rbp`. The kernel must single-step the first, at thrice the cost of the push, which it emulates.
_GUARD = re.compile(rb"\x81\x3d.{4}\x00\xba\x1c\x32(?:\x74.|\x0f\x84.{4})(?=\x55)", re.DOTALL)

#: As `cuGetErrorName` has them, after `CUDA_ERROR_`.
_ERRORS = """
    1:INVALID_VALUE 2:OUT_OF_MEMORY 3:NOT_INITIALIZED 4:DEINITIALIZED 5:PROFILER_DISABLED
    6:PROFILER_NOT_INITIALIZED 7:PROFILER_ALREADY_STARTED 8:PROFILER_ALREADY_STOPPED 34:STUB_LIBRARY
    36:CALL_REQUIRES_NEWER_DRIVER 46:DEVICE_UNAVAILABLE 100:NO_DEVICE 101:INVALID_DEVICE
    102:DEVICE_NOT_LICENSED 200:INVALID_IMAGE 201:INVALID_CONTEXT 202:CONTEXT_ALREADY_CURRENT 205:MAP_FAILED
    206:UNMAP_FAILED 207:ARRAY_IS_MAPPED 208:ALREADY_MAPPED 209:NO_BINARY_FOR_GPU 210:ALREADY_ACQUIRED
    211:NOT_MAPPED 212:NOT_MAPPED_AS_ARRAY 213:NOT_MAPPED_AS_POINTER 214:ECC_UNCORRECTABLE
    215:UNSUPPORTED_LIMIT 216:CONTEXT_ALREADY_IN_USE 217:PEER_ACCESS_UNSUPPORTED 218:INVALID_PTX
    219:INVALID_GRAPHICS_CONTEXT 220:NVLINK_UNCORRECTABLE 221:JIT_COMPILER_NOT_FOUND
    222:UNSUPPORTED_PTX_VERSION 223:JIT_COMPILATION_DISABLED 224:UNSUPPORTED_EXEC_AFFINITY
    225:UNSUPPORTED_DEVSIDE_SYNC 226:CONTAINED 300:INVALID_SOURCE 301:FILE_NOT_FOUND
    302:SHARED_OBJECT_SYMBOL_NOT_FOUND 303:SHARED_OBJECT_INIT_FAILED 304:OPERATING_SYSTEM 400:INVALID_HANDLE
    401:ILLEGAL_STATE 402:LOSSY_QUERY 500:NOT_FOUND 600:NOT_READY 700:ILLEGAL_ADDRESS
    701:LAUNCH_OUT_OF_RESOURCES 702:LAUNCH_TIMEOUT 703:LAUNCH_INCOMPATIBLE_TEXTURING
    704:PEER_ACCESS_ALREADY_ENABLED 705:PEER_ACCESS_NOT_ENABLED 708:PRIMARY_CONTEXT_ACTIVE
    709:CONTEXT_IS_DESTROYED 710:ASSERT 711:TOO_MANY_PEERS 712:HOST_MEMORY_ALREADY_REGISTERED
    713:HOST_MEMORY_NOT_REGISTERED 714:HARDWARE_STACK_ERROR 715:ILLEGAL_INSTRUCTION 716:MISALIGNED_ADDRESS
    717:INVALID_ADDRESS_SPACE 718:INVALID_PC 719:LAUNCH_FAILED 720:COOPERATIVE_LAUNCH_TOO_LARGE
    721:TENSOR_MEMORY_LEAK 800:NOT_PERMITTED 801:NOT_SUPPORTED 802:SYSTEM_NOT_READY
    803:SYSTEM_DRIVER_MISMATCH 804:COMPAT_NOT_SUPPORTED_ON_DEVICE 805:MPS_CONNECTION_FAILED
    806:MPS_RPC_FAILURE 807:MPS_SERVER_NOT_READY 808:MPS_MAX_CLIENTS_REACHED 809:MPS_MAX_CONNECTIONS_REACHED
    810:MPS_CLIENT_TERMINATED 811:CDP_NOT_SUPPORTED 812:CDP_VERSION_MISMATCH 900:STREAM_CAPTURE_UNSUPPORTED
    901:STREAM_CAPTURE_INVALIDATED 902:STREAM_CAPTURE_MERGE 903:STREAM_CAPTURE_UNMATCHED
    904:STREAM_CAPTURE_UNJOINED 905:STREAM_CAPTURE_ISOLATION 906:STREAM_CAPTURE_IMPLICIT 907:CAPTURED_EVENT
    908:STREAM_CAPTURE_WRONG_THREAD 909:TIMEOUT 910:GRAPH_EXEC_UPDATE_FAILURE 911:EXTERNAL_DEVICE
    912:INVALID_CLUSTER_SIZE 913:FUNCTION_NOT_LOADED 914:INVALID_RESOURCE_TYPE
    915:INVALID_RESOURCE_CONFIGURATION 916:KEY_ROTATION 917:STREAM_DETACHED 999:UNKNOWN
"""


def error_name(code: int) -> str:
    found = re.search(rf"\s{code}:(\w+)", _ERRORS)
    return f"CUDA_ERROR_{found[1] if found else code}"


def examine(names: Collection[str], file: BinaryIO) -> dict[str, list[Exits]]:
    """Returns, by function, where to probe it and its variants. No entry appears twice.

    It runs in an unprivileged child.
    """
    symbols = {name + suffix: name for name in names for suffix in _STREAM_SUFFIXES}
    at = {found.entry: (found, symbols[symbol]) for symbol, found in functions.find(symbols, file).items()}
    places: dict[str, list[Exits]] = {}
    for found, name in at.values():
        if found.entry not in found.departures:
            found = found._replace(entry=found.entry + _guard_length(file, found.entry))
        places.setdefault(name, []).append(found)
    return places


def _guard_length(file: BinaryIO, offset: int) -> int:
    """Returns how many bytes to skip at a function's start to get past `_GUARD`, or 0 if it has none."""
    guard = platform.machine() == "x86_64" and _GUARD.match(os.pread(file.fileno(), 17, offset))
    return guard.end() if guard else 0
