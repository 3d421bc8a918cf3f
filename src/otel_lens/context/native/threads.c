/* Each thread's record of its current span (OTEP 4947). The record is updated in place, and `valid` is
 * 0 meanwhile. */
#include <endian.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "publisher.h"

struct thread {
	volatile struct {
		uint64_t trace_high, trace_low, span_id; /* big-endian */
		uint8_t valid, flags;
		uint16_t attributes_size;
	} record;
	struct span span;
	uint32_t tid;
	uint64_t state_id; /* of the Python thread state that owns this */
	struct thread *next, **link;
};

EXPORT __thread struct thread *otel_thread_ctx_v1;

static __thread uint32_t tid;
static __thread bool announced;
static __thread uint64_t retired_state_id;
static struct thread *threads;

/* `otel-lens run` has a uprobe here, to learn where a thread's slot is before the thread's first span. */
EXPORT __attribute__((noinline)) void otel_lens_thread_ready(void **tls_slot, void *log)
{
	__asm__ volatile("" : : "r"(tls_slot), "r"(log) : "memory");
}

uint32_t thread_id(void)
{
	if (!tid)
		tid = syscall(SYS_gettid);
	return tid;
}

/* Writes a thread's record, and logs the switch if the old or the new span is a logged one. */
static void store(struct thread *thread, const struct span *span)
{
	thread->record.valid = 0;
	if (span->id) {
		thread->record.trace_high = htobe64(span->trace_high);
		thread->record.trace_low = htobe64(span->trace_low);
		thread->record.span_id = htobe64(span->id);
		thread->record.flags = span->flags;
		thread->record.valid = 1;
	}
	if (span->logged || thread->span.logged) {
		struct span_log_record record = {.span_id = span->logged ? span->id : 0};
		log_append(SPAN_LOG_CURRENT, 0, thread->tid, record);
	}
	thread->span = *span;
}

/* Clears a thread's record when Python drops the thread's state, and frees it. After a fork and at exit
 * this runs on another thread, and only clears it. */
static void retire(PyObject *capsule)
{
	struct thread *thread = PyCapsule_GetPointer(capsule, NULL);
	notice_fork();
	store(thread, &(struct span){0});
	if (thread != otel_thread_ctx_v1)
		return;
	otel_thread_ctx_v1 = NULL;
	retired_state_id = thread->state_id;
	*thread->link = thread->next;
	if (thread->next)
		thread->next->link = thread->link;
	free(thread);
}

/* Gives this thread a record, which lasts as long as its Python thread state. Returns false on
 * failure. */
static bool register_thread(void)
{
	/* Finalizers still run after `retire`, and nothing would free a record made for them. */
	uint64_t state_id = PyThreadState_GetID(PyThreadState_Get());
	if (state_id == retired_state_id)
		return false;
	PyObject *state = PyThreadState_GetDict();
	if (otel_thread_ctx_v1) /* by a finalizer that the line above ran */
		return true;
	struct thread *thread = state ? calloc(1, sizeof *thread) : NULL;
	PyObject *capsule = thread ? PyCapsule_New(thread, NULL, retire) : NULL;
	if (!capsule) {
		free(thread);
		return false;
	}
	thread->state_id = state_id;
	thread->next = threads;
	thread->link = &threads;
	if (threads)
		threads->link = &thread->next;
	otel_thread_ctx_v1 = threads = thread;
	PyDict_SetItemString(state, "otel_lens", capsule);
	Py_DecRef(capsule);
	return otel_thread_ctx_v1;
}

bool thread_is_ready(void)
{
	return announced && otel_thread_ctx_v1;
}

/* Makes this thread ready to publish, and tells the agent's uprobe once. Returns false on failure. */
bool thread_prepare(void)
{
	if (!otel_thread_ctx_v1 && !register_thread())
		return false;
	otel_thread_ctx_v1->tid = thread_id();
	if (!announced)
		otel_lens_thread_ready((void **)&otel_thread_ctx_v1, process_log());
	return announced = true;
}

void thread_publish(const struct span *span)
{
	struct thread *thread = otel_thread_ctx_v1;
	if (!thread)
		return;
	const struct span *held = &thread->span;
	if (held->id != span->id || held->trace_low != span->trace_low || held->logged != span->logged ||
	    held->flags != span->flags)
		store(thread, span);
}

/* Clears a span from every thread that has it. The format lets only a record's own thread write to it,
 * but this changes one byte, which no reader can see torn. */
void threads_withdraw(uint64_t span_id)
{
	for (struct thread *thread = threads; thread; thread = thread->next)
		if (thread->span.id == span_id)
			store(thread, &(struct span){0});
}

void threads_withdraw_all(void)
{
	for (struct thread *thread = threads; thread; thread = thread->next)
		store(thread, &(struct span){0});
}

void threads_forked(void)
{
	for (struct thread *thread = threads; thread; thread = thread->next) {
		thread->record.valid = 0;
		thread->span = (struct span){0};
	}
	tid = 0;
	announced = false;
}
