/* Native AIO, from io_submit() to the io_getevents() that hands the application the result. */
#pragma once
#include "file/thread.h"

#define AIO_BATCH 1024
/* Loops over a batch. OPAQUE keeps the compiler from merging the two bounds, as an older verifier needs the
 * constant one. */
#define FOR_BATCH(i, count) \
	NO_UNROLL           \
	for (int i = 0; i < AIO_BATCH && ({ OPAQUE(count); i < count; }); i++)

/* The kernel's interface to applications. */
struct aio_request {
	u64 data, unused;
	u16 opcode, priority;
	u32 fd;
};
struct aio_result {
	u64 data, request;
	s64 result;
};
#define AIO_RESULT_BYTES 32

LENS_MAP(file_aio, MAP_LRU_HASH, u64, struct file_call, 8192);

LENS_INLINE u64 aio_key(u64 context, u64 request, u64 data)
{
	return mix(mix(mix(mix(0, bpf_get_current_pid_tgid() >> 32), context), request), data);
}

LENS_FUNC int aio_submit(u64 context, u64 pointer)
{
	enum { PREAD, PWRITE, FSYNC, FDSYNC, PREADV = 7, PWRITEV };
	struct file_thread *thread = current_thread();
	struct lens_state *lens = lens_state();
	u64 address = lens_user_word(pointer), key;
	struct aio_request request;
	struct file_call *call;

	if (!thread || !lens || bpf_probe_read_user(&request, sizeof(request), (void *)address))
		return 0;
	call = &thread->call;
	switch (request.opcode) {
	case PREAD:
	case PREADV:
		call->operation = FILE_READ;
		break;
	case PWRITE:
	case PWRITEV:
		call->operation = FILE_WRITE;
		break;
	case FSYNC:
	case FDSYNC:
		call->operation = FILE_FSYNC;
		break;
	default:
		return 0;
	}
	call->target = target_of(lens_open_file(request.fd), call->task);
	if (!call->target.mount)
		return 0;
	call->start = bpf_ktime_get_boot_ns();
	key = aio_key(context, address, request.data);
	if (bpf_map_lookup_elem(MAP(file_aio), &key)) /* its result will never be seen */
		lens_drop(lens, DROP_PENDING_FULL);
	LENS_KEEP(lens, file_aio, &key, call);
	return 0;
}

LENS_FUNC int aio_refuse(u64 context, u64 pointer)
{
	u64 address = lens_user_word(pointer), key = aio_key(context, address, lens_user_word(address));

	bpf_map_delete_elem(MAP(file_aio), &key);
	return 0;
}

LENS_FUNC int aio_record(u64 key, s64 result)
{
	struct file_call *call = bpf_map_lookup_elem(MAP(file_aio), &key);
	struct lens_state *lens = lens_state();
	struct lens_event event;

	if (!call || !lens)
		return 0;
	describe(&event, call, false, result);
	lens_record(lens, &event);
	return 0;
}

LENS_FUNC int aio_submit_all(u64 context, u64 pointers, s64 count)
{
	struct lens_state *lens = lens_state();

	if (lens && count > AIO_BATCH)
		lens_drop_many(lens, DROP_PENDING_FULL, count - AIO_BATCH);
	FOR_BATCH(i, count)
		aio_submit(context, pointers + 8 * i);
	return 0;
}

LENS_FUNC int aio_refuse_all(u64 context, u64 pointers, s64 count)
{
	FOR_BATCH(i, count)
		aio_refuse(context, pointers + 8 * i);
	return 0;
}

LENS_FUNC int aio_reap(u64 context, u64 address)
{
	struct lens_state *lens = lens_state();
	struct aio_result reaped;
	struct file_call *call;
	u64 key;

	bpf_probe_read_user(&reaped, sizeof(reaped), (void *)address);
	key = aio_key(context, reaped.request, reaped.data);
	call = bpf_map_lookup_elem(MAP(file_aio), &key);
	if (!call || !lens)
		return 0;
	if (!is_retried(reaped.result)) {
		call->end = bpf_ktime_get_boot_ns();
		end_call(lens, call, reaped.result);
		aio_record(key, reaped.result);
	}
	bpf_map_delete_elem(MAP(file_aio), &key);
	return 0;
}

LENS_FUNC int aio_reap_all(u64 context, u64 results, s64 count)
{
	FOR_BATCH(i, count)
		aio_reap(context, results + AIO_RESULT_BYTES * i);
	return 0;
}
