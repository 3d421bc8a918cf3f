/* Each thread's waits, summed by application span. The time budget fills these tables, and GPU probes add to them.
 *
 * A GPU probe includes this after lens.h, and brackets each copy or sync that it times:
 *
 *   at entry    lens_gpu_enter(&origin);
 *   at return   lens_gpu_leave(copy_ns);
 *
 * The whole call, spinning or asleep, then leaves `cpu` and the other waits; only its time on a run queue stays
 * apart. Up to `copy_ns` of it is `gpu_copy` and the rest `gpu_sync`, so pass 0 for a sync. An entry without a
 * return charges nothing, but hides the thread's waits until its span changes. Both calls do nothing outside a
 * sampled span, under BCC, or while the time budget is off. */
#pragma once
#include "lens.h"

#ifdef LENS_BCC
LENS_INLINE void lens_gpu_enter(const struct lens_origin *origin)
{
}
LENS_INLINE void lens_gpu_leave(u64 copy_ns)
{
}
#else

enum budget_part {
	PART_OTHER,
	PART_DISK,
	PART_NETWORK,
	PART_LOCK,
	PART_SLEEP,
	PART_MEMORY,
	PART_GPU_COPY,
	PART_GPU_SYNC
};

struct budget_key {
	u64 owner;
	struct lens_parent span;
	u8 culprit[16]; /* with a port, a peer's IPv6 address; else text */
	u32 tid;
	u16 port;
	u8 part;
	u8 epoch;
};

/* A thread leaves its CPU at `since`, is runnable from `woken`, and runs again at `until`. */
struct budget_wait {
	u64 since, woken, until;
};

/* The last wait is kept because it alone can outlast the span, which another thread may end. */
struct budget_sums {
	u64 blocked_ns, queued_ns, first;
	struct budget_wait last;
};

struct budget_thread {
	struct budget_key key;
	struct budget_wait wait; /* the latest; what has not happened yet is 0 */
	u64 gpu_since, gpu_queued_ns;
	u64 owner_changes; /* as they were when its owner was last checked */
};

struct budget_state {
	u32 on;
};

LENS_MAP(budget_state, MAP_ARRAY, u32, struct budget_state, 1);
LENS_MAP(budget_threads, MAP_HASH, u64, struct budget_thread, 8192); /* by task */
LENS_MAP(budget_sums, MAP_HASH, struct budget_key, struct budget_sums, 32768);

LENS_INLINE struct budget_thread *budget_thread(struct lens_state *lens)
{
	u64 task = bpf_get_current_task();
	struct budget_thread *thread = bpf_map_lookup_elem(MAP(budget_threads), &task);

	if (thread)
		return thread;
	LENS_KEEP(lens, budget_threads, &task, lens->zeros);
	return bpf_map_lookup_elem(MAP(budget_threads), &task);
}

/* A key has one thread, so there is one writer. */
LENS_INLINE void budget_charge(struct lens_state *lens, struct budget_key *key, struct budget_wait *wait)
{
	u32 epoch = lens_epoch(lens);
	struct budget_sums *sums;

	key->epoch = epoch;
	sums = lens_find_or_add(lens, MAP(budget_sums), key, epoch);
	if (!sums)
		return lens_drop(lens, DROP_SERIES_FULL);
	sums->blocked_ns += wait->woken - wait->since;
	sums->queued_ns += wait->until - wait->woken;
	sums->first = sums->first ?: wait->since;
	sums->last = *wait;
}

LENS_INLINE void lens_gpu_enter(const struct lens_origin *origin)
{
	u32 zero = 0;
	struct budget_state *budget = bpf_map_lookup_elem(MAP(budget_state), &zero);
	struct lens_state *lens = lens_state();
	struct budget_thread *thread;

	if (!origin->parent.span_id || !budget || !budget->on || !lens || !(thread = budget_thread(lens)))
		return;
	thread->key.owner = origin->owner;
	thread->key.span = origin->parent;
	thread->key.tid = origin->tid;
	thread->gpu_queued_ns = 0;
	thread->gpu_since = bpf_ktime_get_boot_ns();
}

LENS_FUNC int lens_gpu_leave(u64 copy_ns)
{
	u64 task = bpf_get_current_task(), since, until;
	struct budget_thread *thread = bpf_map_lookup_elem(MAP(budget_threads), &task);
	struct lens_state *lens = lens_state();
	struct budget_key key = {.part = PART_GPU_COPY};

	if (!thread || !thread->gpu_since || !lens)
		return 0;
	since = thread->gpu_since + thread->gpu_queued_ns;
	thread->gpu_since = 0;
	until = bpf_ktime_get_boot_ns();
	key.owner = thread->key.owner;
	key.span = thread->key.span;
	key.tid = thread->key.tid;
	if (copy_ns > until - since)
		copy_ns = until - since;
	if (copy_ns)
		budget_charge(lens, &key, &(struct budget_wait){since, since + copy_ns, since + copy_ns});
	key.part = PART_GPU_SYNC;
	if (since + copy_ns < until)
		budget_charge(lens, &key, &(struct budget_wait){since + copy_ns, until, until});
	return 0;
}
#endif
