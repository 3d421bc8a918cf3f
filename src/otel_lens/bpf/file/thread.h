/* What each thread is doing to a file now. */
#pragma once
#include "file/call.h"

enum thread_state { IDLE, IN_CALL, IN_AIO_SUBMIT, IN_AIO_REAP };

/* Caches the key of the mount that a thread last read or wrote. It is valid until the agent's next tick or the
 * thread's next open, since a mount's address can be reused. */
struct recent_mount {
	u64 vfsmount, key, tick;
};

struct file_thread {
	struct file_call call;
	struct recent_mount recent[2];
	u64 reached; /* the mount that the kernel's own lookup reached, where a hook sees it */
	u64 aio_context, aio_array;
	s64 aio_count;
	u64 state;
};

LENS_MAP(file_threads, MAP_HASH, u64, struct file_thread, 16384);

LENS_INLINE struct file_thread *current_thread(void)
{
	u64 task = bpf_get_current_task();

	return bpf_map_lookup_elem(MAP(file_threads), &task);
}

/* Returns the current thread's entry with a new call in it, or NULL if the thread is not watched. */
LENS_INLINE struct file_thread *watched_thread(struct lens_state *lens, enum file_operation operation)
{
	u64 task = bpf_get_current_task();
	struct lens_origin origin;
	struct file_thread *thread;

	if (!lens || !lens_origin(lens, &origin))
		return NULL;
	thread = current_thread();
	if (!thread) {
		bpf_map_update_elem(MAP(file_threads), &task, lens->zeros, MAP_IF_NEW);
		thread = current_thread();
	}
	if (thread)
		thread->call = (struct file_call){.origin = origin, .task = task, .operation = operation};
	if (!thread || thread->state != IDLE) /* no room, or the last call's return was missed */
		lens_drop(lens, DROP_PENDING_FULL);
	if (thread)
		thread->state = IDLE;
	return thread;
}
