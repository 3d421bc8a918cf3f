/* Time that threads lose to memory: reclaiming it themselves, and asleep in major page faults. Samples of what they
 * read into the page cache tell streaming from thrashing.
 *
 * There is no hook on page faults. A thread's own count of major faults is compared at each switch, and
 * when it has risen, the sleep before it was that fault's. */
#include "lens.h"
#include "switch.h"
#include "syscall.h"

#define PF_EXITING 0x4
#define TASK_INTERRUPTIBLE 0x1
#define TASK_UNINTERRUPTIBLE 0x2
#define JOBCTL_TRAP_FREEZE (1 << 23)
#define SLOT_BITS 12
#define PAGE_BITS 12
#define SAMPLED_PAGES 512 /* one in so many is sampled. No folio is larger, so each sample begins one. */
#define READ_BITS 16
#define AGE_MASK 0xffffffULL /* in units of 2^30 ns */
#define RECENT 560           /* ten minutes */

KERNEL_TYPES_BEGIN
struct sched_info___memory {
	u64 run_delay;
};
struct task_struct___memory {
	unsigned long min_flt, maj_flt, jobctl;
	struct sched_info___memory sched_info;
};
struct inode___memory {
	void *i_sb;
	unsigned long i_ino;
	u32 i_rdev, i_generation;
	s64 i_size;
};
struct address_space___memory {
	struct inode___memory *host;
};
struct page___memory {
	struct address_space___memory *mapping;
};
struct css_set___memory {
	struct cgroup_subsys_state___memory *subsys[1];
};
struct cgroup_subsys_state___memory {
	u64 serial_nr;
};
KERNEL_TYPES_END

enum cgroup_subsys_id { memory_cgrp_id };

enum memory_events {
	EVENT_RECLAIM = LENS_EVENT(0),
	EVENT_MAJOR_FAULT = LENS_EVENT(1),
	EVENT_READ_IN = LENS_EVENT(2),
	EVENT_READ_AGAIN = LENS_EVENT(3),
};
enum memory_cause { CAUSE_MAJOR_FAULT, CAUSE_HOST_RECLAIM, CAUSE_CGROUP_RECLAIM, CAUSE_NODE_RECLAIM };

struct memory_stall {
	u32 cause;
};

LENS_EXPORT(enum, memory_events);
LENS_EXPORT(enum, memory_cause);
LENS_EXPORT(struct, memory_stall);

struct reclaim {
	struct lens_origin origin;
	u64 start;
};

#define NO_FAULT (-1ULL)

struct faulter {
	u64 counted;
	/* The last sleep, or the sleeps of one fault. */
	struct lens_origin origin;
	u64 asleep_since, slept_ns, woke;
	u64 queued; /* its time in run queues up to that sleep, until what followed has been taken off */
	u64 minor;  /* the thread's minor faults then, which tell that fault from the next; or NO_FAULT */
};

/* A cache that saves most switches a hash lookup. Threads that share a slot only cost each other that lookup. */
struct fault_slot {
	u64 settled; /* a thread with nothing to report, and its count */
	u64 asleep;
};

LENS_MAP(reclaims, MAP_HASH, u64, struct reclaim, 4096); /* by task */
LENS_GROWING_HASH(faulters, u64, struct faulter, 16384); /* by task */
LENS_MAP(fault_slots, MAP_ARRAY, u32, struct fault_slot, 1 << SLOT_BITS);
/* By a hash of a cgroup and a page of a file: that hash, with when the page was last read in as its low bits. */
LENS_MAP(pages_read, MAP_ARRAY, u32, u64, 1 << READ_BITS);
LENS_MAP(faults_since, MAP_ARRAY, u32, u64,
         1); /* when the probe started; an older thread's faults so far are not counted */

LENS_FUNC int begin_reclaim(void)
{
	struct task_struct *task = CURRENT;
	struct lens_state *lens = lens_state();
	struct reclaim reclaim;

	if (!lens || KREAD(task, flags) & PF_KTHREAD || !lens_origin(lens, &reclaim.origin))
		return 0;
	reclaim.start = bpf_ktime_get_boot_ns();
	LENS_KEEP(lens, reclaims, &task, &reclaim);
	return 0;
}

LENS_FUNC int end_reclaim(u32 cause)
{
	u64 task = bpf_get_current_task();
	struct reclaim *reclaim = bpf_map_lookup_elem(MAP(reclaims), &task);
	struct lens_state *lens = lens_state();
	struct lens_event event;

	if (!reclaim || !lens)
		return 0;
	lens_begin(&event, EVENT_RECLAIM, &reclaim->origin, reclaim->start);
	LENS_DETAIL(&event, struct memory_stall)->cause = cause;
	lens_record(lens, &event);
	bpf_map_delete_elem(MAP(reclaims), &task);
	return 0;
}

LENS_HOOK(mm_vmscan_direct_reclaim_end, u64 reclaimed_pages)
{
	return end_reclaim(CAUSE_HOST_RECLAIM);
}
LENS_HOOK(mm_vmscan_direct_reclaim_begin, int order, u32 gfp_flags)
{
	return begin_reclaim();
}
LENS_HOOK(mm_vmscan_memcg_reclaim_end, u64 reclaimed_pages)
{
	return end_reclaim(CAUSE_CGROUP_RECLAIM);
}
LENS_HOOK(mm_vmscan_memcg_reclaim_begin, int order, u32 gfp_flags)
{
	return begin_reclaim();
}
LENS_HOOK(mm_vmscan_node_reclaim_end, u64 reclaimed_pages)
{
	return end_reclaim(CAUSE_NODE_RECLAIM);
}
LENS_HOOK(mm_vmscan_node_reclaim_begin, int node, int order, u32 gfp_flags)
{
	return begin_reclaim();
}

LENS_INLINE u64 mix(u64 hash, u64 value)
{
	hash = (hash ^ value) * GOLDEN_RATIO;
	return hash ^ hash >> 32;
}

/* Returns a number that no other memory cgroup than the current task's has had. */
LENS_INLINE u64 memory_cgroup(void)
{
	struct css_set___memory *set = (void *)KREAD(CURRENT, cgroups);
	struct cgroup_subsys_state___memory *memory;

	if (!__builtin_preserve_enum_value(*(enum cgroup_subsys_id *)memory_cgrp_id, 0))
		return 0;
	bpf_probe_read_kernel(&memory, sizeof(memory),
	                      (void **)&set->subsys +
	                              __builtin_preserve_enum_value(*(enum cgroup_subsys_id *)memory_cgrp_id, 1));
	return KREAD(memory, serial_nr);
}

/* Counts a sampled page as read in for the first time, or again by the same cgroup. The kernel's own count of
 * refaults cannot tell that: it includes the first read of a page that anyone has ever had evicted. */
LENS_FUNC int sample_read(u64 mapping, u64 index)
{
	struct inode___memory *inode = KREAD((struct address_space___memory *)mapping, host);
	u64 hash = mix(mix(memory_cgroup(), index), (u64)KREAD(inode, i_sb)), now, *last;
	struct lens_state *lens = lens_state();
	struct lens_series series = {};
	struct lens_origin origin;
	bool same;
	u32 slot;

	hash = mix(mix(hash, KREAD(inode, i_ino)), (u64)KREAD(inode, i_rdev) << 32 | KREAD(inode, i_generation));
	slot = hash & ((1 << READ_BITS) - 1);
	last = bpf_map_lookup_elem(MAP(pages_read), &slot);
	if (!lens || !last || KREAD(CURRENT, flags) & PF_KTHREAD)
		return 0;
	same = (*last ^ hash) <= AGE_MASK;
	if (index << PAGE_BITS >= KREAD(inode, i_size)) { /* the file grows, so this is new data */
		if (same)
			*last = 0;
		return 0;
	}
	if (!lens_owner(lens, lens_pid(lens), &origin))
		return 0;
	now = bpf_ktime_get_boot_ns() >> 30 & AGE_MASK;
	series.kind = same && ((now - *last) & AGE_MASK) < RECENT ? EVENT_READ_AGAIN : EVENT_READ_IN;
	series.owner = origin.owner;
	*last = (hash & ~AGE_MASK) | now;
	lens_count(lens, &series, 1);
	return 0;
}

/* Later kernels pass a folio, which is laid out as its first page. In both, the index follows the mapping. */
LENS_HOOK(mm_filemap_add_to_page_cache, struct page___memory *page)
{
	struct page___memory *page = args->page;
	struct {
		u64 mapping, index;
	} place;

	if (bpf_probe_read_kernel(&place, sizeof(place), &page->mapping) || place.index % SAMPLED_PAGES)
		return 0;
	return sample_read(place.mapping, place.index);
}

LENS_INLINE struct fault_slot *slot_of(u64 task)
{
	u32 index = task * 0x9e3779b97f4a7c15ULL >> (64 - SLOT_BITS);

	return bpf_map_lookup_elem(MAP(fault_slots), &index);
}

LENS_INLINE u64 major_faults(void)
{
	return CURRENT_AS(task_struct___memory, maj_flt);
}

LENS_INLINE u64 time_queued(u64 address)
{
	struct task_struct___memory *task = (void *)address;

	return KERNEL_HAS(task, sched_info.run_delay) ? KREAD(task, sched_info.run_delay) : 0;
}

LENS_INLINE u64 settled(u64 task, u64 faults)
{
	return task ^ faults << 40;
}

/* Begins to follow the current thread, if it is watched. */
LENS_FUNC int follow(u64 faults)
{
	u32 zero = 0;
	u64 *since = bpf_map_lookup_elem(MAP(faults_since), &zero);
	struct lens_state *lens = lens_state();
	struct task_struct *task = CURRENT;
	struct faulter faulter = {.minor = NO_FAULT};

	if (!lens || !since || KREAD(task, flags) & PF_KTHREAD || !lens_owner(lens, lens_pid(lens), &faulter.origin))
		return 0;
	if (KREAD(task, start_boottime) < *since)
		faulter.counted = faults;
	LENS_KEEP(lens, faulters, &task, &faulter);
	return 0;
}

LENS_FUNC int record_timed_fault(void)
{
	u64 task = bpf_get_current_task();
	struct faulter *faulter = bpf_map_lookup_elem(MAP(faulters), &task);
	struct lens_state *lens = lens_state();
	struct lens_event event;

	if (!faulter || !lens)
		return 0;
	lens_begin(&event, EVENT_MAJOR_FAULT, &faulter->origin, faulter->woke - faulter->slept_ns);
	event.end = faulter->woke;
	lens_record(lens, &event);
	return 0;
}

LENS_FUNC int count_untimed_faults(u64 faults)
{
	struct lens_series series = {.kind = EVENT_MAJOR_FAULT};
	struct lens_state *lens = lens_state();
	struct lens_origin origin;

	if (!faults || !lens || !lens_owner(lens, lens_pid(lens), &origin))
		return 0;
	series.owner = origin.owner;
	lens_count(lens, &series, faults);
	return 0;
}

/* Reports the faults that the current thread has finished since it last left a CPU. Only one can have slept. */
LENS_INLINE void report_faults(struct faulter *faulter, struct fault_slot *slot, u64 faults)
{
	if (faulter->asleep_since) { /* the switch to it was missed, so that sleep has no end */
		faulter->asleep_since = 0;
		ADD(slot->asleep, -1);
	}
	if (faulter->queued) { /* the wait for a CPU after the sleep is not memory's doing */
		u64 waited = time_queued(bpf_get_current_task()) - faulter->queued;

		faulter->slept_ns -= waited < faulter->slept_ns ? waited : faulter->slept_ns;
		faulter->woke -= waited;
		faulter->queued = 0;
	}
	if (faults <= faulter->counted)
		return;
	if (faulter->slept_ns) {
		record_timed_fault();
		faulter->counted++;
	}
	count_untimed_faults(faults - faulter->counted);
	faulter->counted = faults;
	faulter->minor = NO_FAULT;
}

LENS_FUNC int leave_cpu(u64 faults, int blocked)
{
	u64 task = bpf_get_current_task(), minor = NO_FAULT;
	struct fault_slot *slot = slot_of(task);
	struct lens_state *lens = lens_state();
	struct lens_origin origin;
	struct faulter *faulter;

	if (!slot || !lens || CURRENT_FIELD(flags) & (PF_KTHREAD | PF_EXITING))
		return 0;
	if (lens_syscall_number(lens_user_registers()) < 0)
		minor = KREAD((struct task_struct___memory *)task, min_flt);
	else if (!faults)
		return 0;
	slot->settled = settled(task, faults);
	if (!bpf_map_lookup_elem(MAP(faulters), &task))
		follow(faults);
	faulter = bpf_map_lookup_elem(MAP(faulters), &task);
	if (!faulter)
		return 0;

	report_faults(faulter, slot, faults);
	if (minor == NO_FAULT || minor != faulter->minor)
		faulter->slept_ns = 0;
	/* A sleep in a system call is seldom a fault's, and cannot be told from one that is. */
	if (blocked && minor != NO_FAULT && lens_origin(lens, &origin)) {
		faulter->origin = origin;
		faulter->minor = minor;
		faulter->queued = time_queued(task);
		faulter->asleep_since = bpf_ktime_get_boot_ns();
		ADD(slot->asleep, 1);
	}
	if (blocked || faulter->slept_ns)
		slot->settled = 0;
	return 0;
}

/* Returns whether a thread in this state may be waiting for a page. A fault waits interruptibly only for FUSE and
 * userfaultfd, and outside a system call only a frozen cgroup does the same. */
LENS_INLINE bool may_wait_for_a_page(u64 state)
{
	if (state & TASK_INTERRUPTIBLE)
		return lens_syscall_number(lens_user_registers()) < 0 &&
		       !(CURRENT_AS(task_struct___memory, jobctl) & JOBCTL_TRAP_FREEZE);
	return state & TASK_UNINTERRUPTIBLE;
}

LENS_INLINE int on_switch(bool preempted, u64 previous, u64 next, u64 state)
{
	u64 faults = major_faults();
	bool blocked = !preempted && may_wait_for_a_page(state);
	struct fault_slot *slot = slot_of(next);

	if (slot && slot->asleep) {
		struct faulter *faulter = bpf_map_lookup_elem(MAP(faulters), &next);

		if (faulter && faulter->asleep_since) {
			faulter->woke = bpf_ktime_get_boot_ns();
			faulter->slept_ns += faulter->woke - faulter->asleep_since;
			faulter->asleep_since = 0;
			ADD(slot->asleep, -1);
		}
	}
	slot = slot_of(previous);
	if (blocked || (faults && slot && slot->settled != settled(previous, faults)))
		leave_cpu(faults, blocked);
	return 0;
}

LENS_HOOK(sched_process_exit, struct task_struct *task)
{
	u64 task = (u64)args->task, faults = major_faults();
	struct fault_slot *slot = slot_of(task);
	struct faulter *faulter;

	if (faults && !bpf_map_lookup_elem(MAP(faulters), &task))
		follow(faults);
	faulter = bpf_map_lookup_elem(MAP(faulters), &task);
	if (slot && faulter) {
		report_faults(faulter, slot, faults);
		bpf_map_delete_elem(MAP(faulters), &task);
		slot->settled = 0;
	}
	return 0;
}

LENS_HOOK(sched_switch, bool preempted, struct task_struct *previous, struct task_struct *next)
{
	return on_switch(args->preempted, (u64)args->previous, (u64)args->next, current_state());
}
LENS_HOOK(sched_switch, bool preempted, struct task_struct *previous, struct task_struct *next, u32 previous_state)
{
	return on_switch(args->preempted, (u64)args->previous, (u64)args->next, args->previous_state);
}
