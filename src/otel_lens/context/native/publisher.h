/* What the publisher's files share. Every function runs under the GIL, which is the only lock. */
#pragma once
#include <stdbool.h>
#include <time.h>

#include "../../bpf/ledger/published.h"
#include "cpython.h"
#include "span_log.h"

#define EXPORT __attribute__((visibility("default")))
#define GOLDEN_RATIO 0x9e3779b97f4a7c15 /* multiply by it, and the top bits are a hash */

struct span {
	uint64_t id, trace_high, trace_low;
	uint8_t flags;
};

struct clocks {
	uint64_t wall, cpu;
	uint32_t switches;
};

/* A thread, as the sums of spans see it. */
struct worker {
	struct tally *tally;  /* the innermost open span that it works for */
	struct clocks clocks; /* when that last changed */
	volatile struct published_spans *published;
	uint32_t tid;
	struct worker *next, **link, *next_leaving;
};

/* The objects of the application's OpenTelemetry SDK that the publisher needs. */
struct sdk {
	void *interpreter; /* that owns these objects; NULL while nothing is published */
	PyObject *variable, *span_key, *span_type, *non_recording_type;
	PyObject *ending; /* the set of spans that are inside end() */
};

/* module.c */
void notice_fork(void);

/* process.c: the process context */
extern unsigned long generation; /* forks between the process that loaded us and this one */
int create_memfd(const char *name, size_t size);
bool process_describe(const char *payload, size_t size);
void process_publish(void);
void process_forked(void);

/* log.c: the span log */
void log_describe(const char *service_name, const char *socket_name);
bool log_admits(uint64_t duration, bool even_if_quick);
void log_append(struct span_log_record record);

/* tallies.c: the sums of each sampled span */
struct tally *tally_start(uint64_t id, uint64_t parent_id, bool given_time);
struct tally *tally_find(uint64_t id);
void tally_end(struct tally *tally, const struct span *span, uint64_t start, uint64_t end, bool given_time);
void tally_drop(struct tally *tally);
void work_for(struct worker *worker, uint64_t span_id);
void tallies_forked(void);

/* threads.c: the thread context */
extern struct worker *workers;
bool thread_is_ready(void);
bool thread_prepare(void);
uint32_t thread_id(void);
void thread_publish(const struct span *span, uint64_t works_for);
void threads_withdraw(uint64_t span_id);
void threads_withdraw_all(void);
void threads_forked(void);

/* spans.c: reads the SDK's spans, for their sums and the thread context */
extern struct sdk sdk;
void spans_init(void);
void publish_current(bool idle);
void span_starting(PyObject *span, bool explicit_time);
bool span_ending(PyObject *span, PyObject *time, bool explicit_time);

/* switches.c: the moments when a thread's context changes */
void refresh(void);
void set_idle(bool idle);
bool follow_contexts(PyObject *set, PyObject *reset, PyObject *run);
bool follow_loops(PyObject *set_running_loop);
bool follow_eager_tasks(PyObject *task_type, PyObject *task_init);
void follow_greenlets(PyObject *settrace);
bool trace_greenlets(void);

/* imports.c */
void redirect_context_calls(int (*enter)(PyObject *), int (*leave)(PyObject *));

/* Returns a clock's reading in nanoseconds, or 0 if it cannot be read. */
static inline uint64_t clock_ns(clockid_t clock)
{
	struct timespec now = {0};
	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* Returns whether the calling interpreter is the one that publishes. It also catches up with a fork. */
static inline bool active(void)
{
	if (sdk.interpreter != PyInterpreterState_Get())
		return false;
	notice_fork();
	return true;
}
