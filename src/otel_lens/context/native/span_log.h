/* The span log, through which the publisher hands over the spans that turned out slow.
 *
 * It is a memfd named SPAN_LOG_NAME, sealed at its size: this header, then a ring of records. A process and its
 * forked children write to one log, so that the agent need not find a child that lives for a moment. Ids are
 * big-endian, which is W3C byte order; other numbers are host-endian. A change of layout or meaning takes a new
 * version.
 *
 * A writer never waits. It takes number n (from 0) by adding 1 to `head`, fills slot n % capacity, and sets that
 * record's `sequence` last.
 *
 * This is the only definition of the layout. After changing it, run
 * tests/timeline/generate_span_log_layout.py, which writes timeline/span_log_layout.py for the agent.
 */
#pragma once
#include <stdint.h>

#define SPAN_LOG_NAME "otel_lens_spans"
#define SPAN_LOG_MAGIC "LENSSPAN"
#define SPAN_LOG_VERSION 2
#define SPAN_LOG_CAPACITY 32768
#define SPAN_LOG_DEFAULT_THRESHOLD_NS 10000000
#define SPAN_LOG_MOST_A_SECOND 4096

/* A span id, or half of a trace id. It is big-endian in the log. */
typedef uint64_t span_log_id;

enum span_log_flag {
	/* The application supplied the start, or the end, which may then be far from the clock. */
	SPAN_LOG_GIVEN_START = 1,
	SPAN_LOG_GIVEN_END = 2,
	/* A thread was still working for it when it ended. */
	SPAN_LOG_OUTLIVED = 4,
	/* It stood for itself and all above it in some thread's accounts. */
	SPAN_LOG_DEEP = 8,
	/* It is nested so deep that its children were given to its parent. */
	SPAN_LOG_CUT_OFF = 16,
};

/* A thread works for a span while that span or a descendant is current on it. Times are in nanoseconds. */
struct span_log_record {
	uint64_t sequence; /* n + 1 */
	span_log_id span_id;
	span_log_id trace_id[2];       /* the high half, then the low */
	uint64_t account;              /* under which the kernel has summed its waits: see bpf/ledger/published.h */
	uint64_t parent_account;       /* its nearest open ancestor's, or 0 */
	uint64_t start_unix, end_unix; /* as the SDK exports them; 0 if the application gave no integer */
	uint64_t logged_unix;
	uint64_t elapsed;  /* from start() to end() */
	uint64_t held;     /* in which at least one thread worked for it */
	uint64_t worked;   /* each thread's time, summed */
	uint64_t cpu;      /* of that, by the threads' CPU clocks */
	uint32_t switches; /* how often those threads left a CPU meanwhile */
	uint32_t flags;
};

struct span_log {
	char magic[8];
	uint32_t version;
	uint32_t record_size;
	uint32_t capacity;
	/* The agent may set these two. A span is logged if it lasted longer than the threshold, unless
	 * `most_a_second` that were about as slow, or slower, have been logged in the same second. */
	uint32_t most_a_second;
	uint64_t threshold_ns;
	uint64_t head;
	uint64_t refused; /* spans over the threshold that were not logged */
	/* NUL-padded, and cut if longer. Unlike the process context, it outlives the process. */
	char service_name[208];
	struct span_log_record records[];
};
