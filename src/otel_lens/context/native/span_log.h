/* The span log: what a process's sampled spans did, for the time budget.
 *
 * It is a memfd named SPAN_LOG_NAME, sealed at its size: this header, then a ring of records.
 * Ids are big-endian, which is W3C byte order; other numbers are host-endian. A process has one log,
 * and a forked child starts its own. A change of layout or meaning takes a new version; a new kind
 * or flag does not.
 *
 * There is one writer at a time, and it never waits. Record n (from 0) goes to slot n % capacity, and
 * `head` then becomes n + 1. A reader takes `head`, copies records, and takes `head` again: a record
 * at or below the second head - capacity may have been overwritten during the copy.
 *
 * This is the only definition of the layout. After changing it, run
 * tests/timeline/generate_span_log_layout.py, which writes timeline/span_log_layout.py for the agent.
 */
#pragma once
#include <stdint.h>

#define SPAN_LOG_NAME "otel_lens_spans"
#define SPAN_LOG_MAGIC "LENSSPAN"
#define SPAN_LOG_VERSION 1
#define SPAN_LOG_CAPACITY 65536 /* 3 s at 20,000 records a second, in 4 MiB */

/* A record's `tag` packs, from the lowest bit: the thread id, in the writer's pid namespace; the
 * record's kind; and its flags. */
#define SPAN_LOG_TID_MASK 0xFFFFFF
#define SPAN_LOG_KIND_SHIFT 24
#define SPAN_LOG_KIND_MASK 0xF
#define SPAN_LOG_FLAGS_SHIFT 28

/* A span id, or half of a trace id. It is big-endian in the log. */
typedef uint64_t span_log_id;

enum span_log_kind {
	/* From `time` until its next such record, thread `tid` works for `span_id`, or for no logged
	 * span if that is 0. No later field is set. A span can be current on several threads at once. */
	SPAN_LOG_CURRENT = 1,
	/* Every field but `end_unix` is set. */
	SPAN_LOG_START = 2,
	/* Every field is set. Each thread that still held the span has logged 0 before this record, and
	 * the span is never current again. Its children may outlive it. */
	SPAN_LOG_END = 3,
};

enum span_log_flag {
	/* The application supplied the start (START) or end (END), so `time` may be far from it. */
	SPAN_LOG_EXPLICIT_TIME = 1,
	SPAN_LOG_REMOTE_PARENT = 2,
};

struct span_log_record {
	uint32_t sequence; /* the low bits of n + 1 */
	uint32_t tag;      /* thread id, kind and flags */
	uint64_t time;     /* CLOCK_BOOTTIME, ns; never decreases within a log */
	span_log_id span_id;
	span_log_id parent_id;   /* 0 for a root */
	span_log_id trace_id[2]; /* the high half, then the low */
	uint64_t start_unix;     /* ns, as the SDK exports them; 0 if the application gave no integer */
	uint64_t end_unix;
};

struct span_log {
	char magic[8];
	uint32_t version;
	uint32_t record_size;
	uint32_t capacity;
	uint32_t pid; /* in the writer's pid namespace */
	uint64_t head;
	/* NUL-padded, and cut if longer. Unlike the process context, it outlives the process. */
	char service_name[224];
	struct span_log_record records[];
};
