/* What the publisher's files share. Every function runs under the GIL, which is the only lock. */
#pragma once
#include <stdbool.h>

#include "cpython.h"
#include "span_log.h"

#define EXPORT __attribute__((visibility("default")))

struct span {
	uint64_t id, trace_high, trace_low;
	uint8_t flags;
	bool logged; /* sampled, and started by this process's SDK */
};

/* The objects of the application's OpenTelemetry SDK that the publisher needs. */
struct sdk {
	void *interpreter; /* that owns these objects; NULL while nothing is published */
	PyObject *variable, *span_key, *span_type, *non_recording_type;
	PyObject *ending; /* the set of spans that are inside end() */
};

/* module.c */
void notice_fork(void);

/* process.c: the process context and the span log */
extern unsigned long generation; /* forks between the process that loaded us and this one */
bool process_describe(const char *payload, size_t size, const char *service_name, const char *handover);
struct span_log *process_log(void);
void process_forked(void);
void log_append(enum span_log_kind kind, unsigned flags, uint32_t tid, struct span_log_record record);

/* threads.c: the thread context */
bool thread_is_ready(void);
bool thread_prepare(void);
uint32_t thread_id(void);
void thread_publish(const struct span *span);
void threads_withdraw(uint64_t span_id);
void threads_withdraw_all(void);
void threads_forked(void);

/* spans.c: reads the SDK's spans, for the span log and the thread context */
extern struct sdk sdk;
void spans_init(void);
void publish_current(bool idle);
void span_starting(PyObject *span, PyObject *time, bool explicit_time);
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

/* Returns whether the calling interpreter is the one that publishes. It also catches up with a fork. */
static inline bool active(void)
{
	if (sdk.interpreter != PyInterpreterState_Get())
		return false;
	notice_fork();
	return true;
}
