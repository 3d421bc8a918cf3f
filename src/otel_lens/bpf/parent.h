/* The application's current span, read from its thread's OpenTelemetry thread context (OTEP 4947). */
#pragma once
#include "shared.h"
#include "task.h"

/* The head of the application's record. */
struct lens_thread_context {
	struct lens_parent span;
	u8 valid;
	u8 flags;
} __attribute__((packed));

/* User memory is read onto the stack, never into a map or the ring. With hardened usercopy, Linux 5.19 to 6.3
 * take a lock to check those, which can deadlock in the scheduler's hooks. So keep origins on the stack too. */
LENS_INLINE u64 lens_user_word(u64 address)
{
	u64 word;

	bpf_probe_read_user(&word, sizeof(word), (void *)address); /* a failed read zeroes */
	return word;
}

/* Where the current thread has a thread-local variable, or 0 if it has no copy yet. */
LENS_INLINE u64 lens_thread_local(struct lens_tls *tls, u64 thread_pointer)
{
	u64 vector, block;

	if (!tls->slot_offset)
		return tls->offset ? thread_pointer + tls->offset : 0;
	vector = lens_user_word(thread_pointer + tls->pointer_offset);
	if (lens_user_word(vector) < tls->minimum)
		return 0;
	block = lens_user_word(vector + tls->slot_offset);
	return block && block != -1ULL ? block + tls->offset : 0;
}

/* The record that such a variable points to, if it holds a span. */
LENS_FUNC u64 lens_live_record(u64 variable)
{
	u64 record = variable ? lens_user_word(variable) : 0;
	struct lens_thread_context context;

	if (!record)
		return 0;
	if (bpf_probe_read_user(&context, sizeof(context), (void *)record)) {
		struct lens_state *lens = lens_state();

		if (lens)
			lens_drop(lens, DROP_CONTEXT_UNMAPPED);
		return 0;
	}
	if (context.valid != 1 || !context.span.span_id || !(context.span.trace_id[0] | context.span.trace_id[1]))
		return 0;
	return record;
}

LENS_FUNC u64 lens_find_record(u32 pid)
{
	struct lens_publisher *publisher = bpf_map_lookup_elem(MAP(publishers), &pid);
	u64 address = bpf_get_current_task(), record = 0, *announced;
	struct task_struct *task = (void *)address;

	if (publisher) {
		u64 thread_pointer = THREAD_POINTER(task);

		if (KREAD(task, flags) & PF_IO_WORKER) /* it has the thread pointer of whoever made it */
			return 0;
		record = lens_live_record(lens_thread_local(&publisher->copies[0], thread_pointer))
			     ?: lens_live_record(lens_thread_local(&publisher->copies[1], thread_pointer));
	}
	if (record)
		return record;
	announced = bpf_map_lookup_elem(MAP(announced_threads), &address);
	return announced ? lens_live_record(*announced) : 0;
}

/* Sets the origin's parent if the thread is in a sampled span. In one that is not, nothing is traced. */
LENS_INLINE void lens_read_parent(u32 pid, struct lens_origin *origin)
{
	struct lens_thread_context *context = (void *)lens_find_record(pid);
	u8 flags;

	if (!context)
		return;
	bpf_probe_read_user(&flags, sizeof(flags), &context->flags);
	origin->traced = flags & 1;
	if (origin->traced)
		bpf_probe_read_user(&origin->parent, sizeof(origin->parent), context);
}
