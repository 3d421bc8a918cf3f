"""Names of the `io_uring` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span, verdict_kind
from otel_lens.semconv.common import BUSY_TIME, COUNT, CPU_MODE, ERROR_TYPE, SIZE

SUBMISSION = "io_uring.submission"
COMPLETION = "io_uring.completion"

#: The kernel's IORING_OP_ names by number, which is part of its interface to applications.
OPERATIONS = (
    *("nop", "readv", "writev", "fsync", "read_fixed", "write_fixed", "poll_add", "poll_remove"),  # 0
    *("sync_file_range", "sendmsg", "recvmsg", "timeout", "timeout_remove", "accept", "async_cancel"),  # 8
    *("link_timeout", "connect", "fallocate", "openat", "close", "files_update", "statx", "read"),  # 15
    *("write", "fadvise", "madvise", "send", "recv", "openat2", "epoll_ctl", "splice"),  # 23
    *("provide_buffers", "remove_buffers", "tee", "shutdown", "renameat", "unlinkat", "mkdirat"),  # 31
    *("symlinkat", "linkat", "msg_ring", "fsetxattr", "setxattr", "fgetxattr", "getxattr", "socket"),  # 38
    *("uring_cmd", "send_zc", "sendmsg_zc", "read_multishot", "waitid", "futex_wait", "futex_wake"),  # 46
    *("futex_waitv", "fixed_fd_install", "ftruncate", "bind", "listen", "recv_zc", "epoll_wait"),  # 53
    *("readv_fixed", "writev_fixed", "pipe", "nop128", "uring_cmd128"),  # 60
)

OPERATION = attribute(
    "lens.io_uring.operation", "string", "The opcode in lower case, such as `read_fixed`, or `other`."
)
BUFFERS = attribute("lens.io_uring.buffers", "string", "`registered` or `plain`, for reads and writes.")

REQUEST_SPAN = span(
    "io_uring <operation>",
    "An io_uring request, from submission to completion.",
    *(OPERATION, BUFFERS, COUNT, SIZE, BUSY_TIME, ERROR_TYPE),
)

REQUESTS = metric(
    Metric(
        "lens.io_uring.requests",
        "counter",
        "{request}",
        "Requests submitted.",
        by=(OPERATION, BUFFERS),
        event=SUBMISSION,
    )
)
DURATION = metric(
    Metric(
        "lens.io_uring.duration",
        "histogram",
        "s",
        "Time from a request's submission to its completion.",
        by=(OPERATION, BUFFERS, ERROR_TYPE),
        event=COMPLETION,
        measure="duration",
    )
)
IO = metric(
    Metric(
        "lens.io_uring.io",
        "counter",
        "By",
        "Bytes read, written, sent, received and spliced.",
        by=(OPERATION, BUFFERS),
        event=COMPLETION,
        measure="size",
    )
)
QUEUE_DEPTH = metric(
    Metric(
        "lens.io_uring.queue_depth",
        "gauge",
        "{request}",
        "The mean number of requests in flight on a ring as each is submitted.",
    )
)
CPU_TIME = metric(
    Metric(
        "lens.io_uring.cpu.time",
        "counter",
        "s",
        "CPU time of threads while they submit requests. Divide by `lens.io_uring.io` for the time a byte.",
        by=(CPU_MODE,),
    )
)
PINNED_PAGES = metric(
    Metric(
        "lens.io_uring.pinned_pages",
        "counter",
        "{page}",
        "Pages pinned for direct I/O on buffers that are neither registered nor in huge pages.",
    )
)

IO_PAGE_PINNING = verdict_kind("io_page_pinning", "A submitter is CPU-bound pinning pages for direct I/O.")
