/* The threads that submit io_uring requests: their CPU time, and how much of it goes to pinning pages.
 *
 * No tracepoint marks pinning. But between the submission of a direct read or write and its first bio, the
 * kernel does little else than pin that bio's pages, so that is what we time. */
#pragma once
#include "scheduler.h"
#include "uring_requests.h"
#include "lens.h"

KERNEL_TYPES_BEGIN
struct page {
	u64 unused;
};
struct bio_vec {
	struct page *bv_page;
};
struct bvec_iter {
	unsigned int bi_size;
};
struct bio {
	struct bvec_iter bi_iter;
	struct bio_vec *bi_io_vec;
};
KERNEL_TYPES_END

/* A thread's time in a longer pause between two submissions is not counted as submitting. */
#define LONGEST_PAUSE_NS 1000000000ULL

/* These only grow. signals/io_uring/facts.py describes them. */
struct uring_sums {
	u64 requests, depth;
	u64 elapsed_ns, ran_ns, waited_ns, user_ns, system_ns;
	u64 polled_requests;
	u64 pinned_requests, pinned_size;
	u64 timed_ns, timed_size;
};

struct uring_submitter {
	struct uring_sums sums;
	u64 owner;
	u64 submitted; /* when it last did, and its clocks then */
	struct clocks clocks;
	u64 unpinned; /* that request, if its buffer is plain and it has had no bio */
	u64 issued;
};

LENS_MAP(uring_threads, MAP_HASH, u64, struct uring_submitter, 4096); /* by bpf_get_current_pid_tgid() */

LENS_FUNC int note_submission(u64 owner, u64 depth, u32 ring_flags, u64 plain_request, u64 now)
{
	enum { POLLS_DEVICE = 1, POLLS_SUBMISSIONS = 2 };
	u64 id = bpf_get_current_pid_tgid();
	struct uring_submitter *thread = bpf_map_lookup_elem(MAP(uring_threads), &id);
	struct clocks clocks;

	if (!thread) {
		struct lens_state *lens = lens_state();

		if (!lens)
			return 0;
		bpf_map_update_elem(MAP(uring_threads), &id, lens->zeros, MAP_IF_NEW);
		thread = bpf_map_lookup_elem(MAP(uring_threads), &id);
		if (!thread)
			return lens_drop(lens, DROP_PROCESSES_FULL), 0;
	}
	read_clocks(&clocks);
	if (thread->owner == owner && now - thread->submitted < LONGEST_PAUSE_NS && clocks.ran >= thread->clocks.ran) {
		thread->sums.elapsed_ns += now - thread->submitted;
		thread->sums.ran_ns += clocks.ran - thread->clocks.ran;
		thread->sums.waited_ns += clocks.waited - thread->clocks.waited;
		thread->sums.user_ns += clocks.user - thread->clocks.user;
		thread->sums.system_ns += clocks.system - thread->clocks.system;
	}
	thread->owner = owner;
	thread->submitted = now;
	thread->clocks = clocks;
	thread->sums.requests++;
	thread->sums.depth += depth;
	thread->sums.polled_requests += !!(ring_flags & (POLLS_DEVICE | POLLS_SUBMISSIONS));
	thread->unpinned = plain_request;
	if (plain_request)
		thread->issued = bpf_ktime_get_boot_ns(); /* afresh, so that our own time is not taken for pinning */
	return 0;
}

/* A request with a plain buffer has ended, and had `pinned_size` bytes pinned a page at a time. */
LENS_FUNC int note_completion(u64 id, u64 request, u64 pinned_size)
{
	struct uring_submitter *thread = bpf_map_lookup_elem(MAP(uring_threads), &id);

	if (!thread)
		return 0;
	if (thread->unpinned == request)
		thread->unpinned = 0;
	if (pinned_size) {
		ADD(thread->sums.pinned_requests, 1);
		ADD(thread->sums.pinned_size, pinned_size);
	}
	return 0;
}

/* Returns whether a page is part of a huge one. All but the first page of a huge page have the low bit of their
 * second word set, so either this page or the next has. */
LENS_INLINE bool is_huge(void *page)
{
	u64 own, next;

	bpf_probe_read_kernel(&own, sizeof(own), page + 8);
	bpf_probe_read_kernel(&next, sizeof(next), page + KERNEL_SIZE(struct page) + 8);
	return (own | next) & 1;
}

/* The current thread has queued a bio. Returns its request if that turns out to be in huge pages. */
LENS_INLINE u64 note_bio(struct bio *bio)
{
	u64 id = bpf_get_current_pid_tgid(), request, now;
	struct uring_submitter *thread = bpf_map_lookup_elem(MAP(uring_threads), &id);
	struct bio_vec *first;

	if (!thread || !thread->unpinned)
		return 0;
	now = bpf_ktime_get_boot_ns();
	request = thread->unpinned;
	thread->unpinned = 0;
	if (!uring_direct(request))
		return 0;
	first = KREAD(bio, bi_io_vec);
	if (is_huge(KREAD(first, bv_page)))
		return request;
	thread->sums.timed_ns += now - thread->issued;
	thread->sums.timed_size += KREAD(bio, bi_iter.bi_size);
	return 0;
}
