/* Time that threads lose to memory: reclaiming it themselves, and asleep in major page faults. Samples of what they
 * read into the page cache tell streaming from thrashing.
 *
 * The ledger counts and times the faults. */
#include "lens.h"

#define PAGE_BITS 12
#define SAMPLED_PAGES 512 /* one in so many is sampled. No folio is larger, so each sample begins one. */
#define READ_BITS 16
#define AGE_MASK 0xffffffULL /* in units of 2^30 ns */
#define RECENT 560           /* ten minutes */

KERNEL_TYPES_BEGIN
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

LENS_MAP(reclaims, MAP_HASH, u64, struct reclaim, 4096); /* by task */
/* By a hash of a cgroup and a page of a file: that hash, with when the page was last read in as its low bits. */
LENS_MAP(pages_read, MAP_ARRAY, u32, u64, 1 << READ_BITS);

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
