/* Follows io_uring requests from submission to completion, in the same way on every kernel from 5.14 and 5.10.162.
 *
 * A probe that includes this gets the hooks, and must define uring_submitted() and uring_completed(). A kernel has
 * only one of io_uring_submit_sqe and io_uring_submit_req, and may lack io_uring_req_failed and
 * io_uring_cqe_overflow, so each of those must be an optional group of its own. Read these structs in LENS_INLINEs
 * only: a LENS_FUNC is verified even on a kernel that lacks them. */
#pragma once
#include "loader.h"

KERNEL_TYPES_BEGIN
struct io_ring_ctx {
	unsigned int flags;
};
struct io_kiocb {
	struct file *file; /* from 5.18, not yet set at submission; set at completion if the descriptor was good */
	u8 opcode;
	unsigned int flags;
	struct io_ring_ctx *ctx;
	struct {
		u64 user_data;
	} cqe;
	u64 user_data; /* until 5.19 */
};
/* A read or write begins with this. */
struct kiocb___uring {
	int ki_flags;
};
struct trace_event_raw_io_uring_submit_sqe {
	void *req;
};
struct trace_event_raw_io_uring_submit_req {
	void *req;
};
struct trace_event_raw_io_uring_complete {
	void *req;
};
KERNEL_TYPES_END

#define URING_TRACES_REQUEST(tracepoint) KERNEL_HAS((struct trace_event_raw_##tracepoint *)0, req)
#define URING_SERVED (URING_TRACES_REQUEST(io_uring_submit_sqe) || URING_TRACES_REQUEST(io_uring_submit_req))

/* From the kernel's interface to applications. */
enum { URING_SKIP_SUCCESS = 1 << 6 };                  /* io_kiocb.flags: it completes only if it fails */
enum { URING_MORE = 1 << 1, URING_NOTIFIES = 1 << 3 }; /* a completion's flags */
enum { URING_CANCELLED = -125 };

struct uring_completion {
	u64 ring, user_data;
	u64 request; /* 0 before 5.18, for all but the last of a multishot request, and past a full ring */
	s32 result;
	u32 flags;
};

/* Called in the submitting thread, which belongs to the ring's process even with SQPOLL. */
LENS_INLINE void uring_submitted(struct io_kiocb *request, u8 opcode);
/* Called in any context, before the request is freed. */
LENS_INLINE void uring_completed(struct uring_completion *completion);

/* Not every completion names its request, so requests are keyed by what all of them name: the ring and the
 * user_data. Requests in flight that share both are told apart by `slot`, which is their address or, on kernels
 * whose completions never name it, a small number. */
struct uring_key {
	u64 ring, user_data, slot;
};

#define URING_SLOTS 256

LENS_MAP(uring_last_slots, MAP_LRU_HASH, struct uring_key, u64, 1024);

LENS_INLINE u64 uring_user_data(struct io_kiocb *request)
{
	return KERNEL_HAS(request, user_data) ? KREAD(request, user_data) : KREAD(request, cqe.user_data);
}

/* Stores a value in a hash map keyed by uring_key, and returns false if the map is full. The value's first u64 must
 * be the request's address. Never keep a request with URING_SKIP_SUCCESS: nothing would remove it. */
LENS_INLINE bool uring_keep(void *map, struct io_kiocb *request, void *value)
{
	enum { TAKEN = -17 };
	struct uring_key first = {(u64)KREAD(request, ctx), uring_user_data(request)}, key = first;
	int error = bpf_map_update_elem(map, &key, value, MAP_IF_NEW);
	u64 *last;

	if (error != TAKEN)
		return !error;
	if (URING_TRACES_REQUEST(io_uring_complete)) {
		key.slot = (u64)request;
		return !bpf_map_update_elem(map, &key, value, MAP_REPLACE);
	}
	NO_UNROLL
	for (int slot = 1; slot < URING_SLOTS && error == TAKEN; slot++) {
		key.slot = slot;
		error = bpf_map_update_elem(map, &key, value, MAP_IF_NEW);
	}
	FORGET_MEMORY();
	last = bpf_map_lookup_elem(MAP(uring_last_slots), &first);
	if (!last || *last < key.slot)
		bpf_map_update_elem(MAP(uring_last_slots), &first, &key.slot, MAP_REPLACE);
	return !error;
}

/* Returns the value that was kept for a completion, or NULL, and sets `key`. Delete it by that key unless the
 * completion has URING_MORE. */
LENS_INLINE void *uring_find(void *map, struct uring_completion *completion, struct uring_key *key)
{
	u64 *kept, *last;

	*key = (struct uring_key){completion->ring, completion->user_data};
	kept = bpf_map_lookup_elem(map, key);
	if (kept && (!completion->request || *kept == completion->request))
		return kept;
	if (URING_TRACES_REQUEST(io_uring_complete)) {
		key->slot = completion->request;
		return bpf_map_lookup_elem(map, key);
	}
	last = bpf_map_lookup_elem(MAP(uring_last_slots), key);
	if (!last)
		return NULL;
	NO_UNROLL
	for (int slot = 1; slot < URING_SLOTS; slot++) {
		key->slot = slot;
		kept = bpf_map_lookup_elem(map, key);
		if (kept)
			return kept;
		if (slot >= *last)
			break;
	}
	return NULL;
}

/* Whether a read or write that was issued bypasses the page cache. */
LENS_INLINE bool uring_direct(u64 request)
{
	enum { DIRECT = 1 << 17 };

	return KREAD((struct kiocb___uring *)request, ki_flags) & DIRECT;
}

LENS_INLINE int uring_complete(u64 ring, u64 request, u64 user_data, s32 result, u32 flags)
{
	struct uring_completion completion = {ring, user_data, request, result, flags};

	/* A zero-copy send's second completion only gives its buffer back. */
	if (URING_SERVED && !(flags & URING_NOTIFIES))
		uring_completed(&completion);
	return 0;
}

/* Ignores a completion that has no request and is no part of a multishot one: it is a message from another ring. */
LENS_INLINE int uring_complete_named(u64 ring, u64 request, u64 user_data, s32 result, u32 flags)
{
	if (!request && !(flags & URING_MORE))
		return 0;
	return uring_complete(ring, request, user_data, result, request ? flags & ~URING_MORE : flags);
}

LENS_HOOK(io_uring_complete, struct io_ring_ctx *ring, struct io_kiocb *request,
          struct io_uring_cqe *entry) /* from 6.13 */
{
	struct {
		u64 user_data;
		s32 result;
		u32 flags;
	} entry;

	bpf_probe_read_kernel(&entry, sizeof(entry), args->entry);
	return uring_complete_named((u64)args->ring, (u64)args->request, entry.user_data, entry.result, entry.flags);
}
LENS_HOOK(io_uring_complete, struct io_ring_ctx *ring, u64 user_data, s32 result, u32 flags)
{
	return uring_complete((u64)args->ring, 0, args->user_data, args->result, args->flags);
} /* until 5.18 */
LENS_HOOK(io_uring_complete, struct io_ring_ctx *ring, struct io_kiocb *request, u64 user_data, s32 result, u32 flags)
{
	return uring_complete_named((u64)args->ring, (u64)args->request, args->user_data, args->result, args->flags);
}
LENS_HOOK(io_uring_cqe_overflow, struct io_ring_ctx *ring, u64 user_data, s32 result, u32 flags)
{
	return uring_complete((u64)args->ring, 0, args->user_data, args->result, args->flags);
}

/* When a request with URING_SKIP_SUCCESS fails, those linked after it are cancelled without a completion. */
LENS_HOOK(io_uring_fail_link, struct io_kiocb *request, struct io_kiocb *link)
{
	struct io_kiocb *link = args->link;

	if (URING_SERVED && KREAD(link, flags) & URING_SKIP_SUCCESS)
		uring_complete((u64)KREAD(link, ctx), (u64)link, uring_user_data(link), URING_CANCELLED, 0);
	return 0;
}

LENS_INLINE int uring_submit(struct io_kiocb *request)
{
	if (URING_SERVED)
		uring_submitted(request, KREAD(request, opcode));
	return 0;
}

/* Counts a malformed request as submitted. Its opcode comes from its entry, as the kernel discards an unknown one. */
LENS_INLINE int uring_refuse(void *entry, struct io_kiocb *request)
{
	u8 opcode;

	bpf_probe_read_kernel(&opcode, sizeof(opcode), entry);
	if (URING_SERVED)
		uring_submitted(request, opcode);
	return 0;
}

LENS_HOOK(io_uring_req_failed, struct io_uring_sqe *entry, struct io_kiocb *request, int error)
{
	REQUIRE_ARGUMENT(error);
	return uring_refuse(args->entry, args->request);
}
LENS_HOOK(io_uring_req_failed, struct io_uring_sqe *entry, struct io_ring_ctx *ring, struct io_kiocb *request,
          int error)
{
	REQUIRE_ARGUMENT(error);
	return uring_refuse(args->entry, args->request);
}
LENS_HOOK(io_uring_submit_req, struct io_kiocb *request)
{
	return uring_submit(args->request);
} /* from 6.4 */
LENS_HOOK(io_uring_submit_sqe, struct io_kiocb *request, bool nonblocking)
{
	return uring_submit(args->request);
}
LENS_HOOK(io_uring_submit_sqe, struct io_ring_ctx *ring, struct io_kiocb *request, u64 user_data, u8 opcode, u32 flags,
          bool nonblocking, bool sq_thread)
{
	REQUIRE_ARGUMENT(sq_thread);
	return uring_submit(args->request);
} /* until 6.0 */
