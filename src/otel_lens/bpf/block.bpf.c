/* Block requests. A bio belongs to the task that queued it, however it is split or merged and whoever dispatches
 * it. */
#include "enclose.h"
#include "pending.h"

#ifdef LENS_BCC
#include <linux/blk-mq.h>

/* The head of the kernel's blkcg_gq, which is in no header that BCC can include. */
struct lens_blkg {
	void *queue, *in_queue[2], *in_cgroup[2];
	struct cgroup_subsys_state *blkcg;
};
#define BLKG struct lens_blkg

LENS_INLINE struct gendisk *disk_of(struct bio *bio)
{
#ifdef BIO_MAX_PAGES /* renamed in the release that replaced bi_disk */
	return KREAD(bio, bi_disk);
#else
	struct block_device *device = KREAD(bio, bi_bdev);

	return KREAD(device, bd_disk);
#endif
}
#else
KERNEL_TYPES_BEGIN
struct gendisk {
	char disk_name[32];
};
struct block_device {
	struct gendisk *bd_disk;
};
struct blkcg_gq {
	struct blkcg *blkcg;
};
struct bvec_iter {
	unsigned int bi_size;
};
struct bio {
	struct bio *bi_next;
	struct block_device *bi_bdev;
	struct gendisk *bi_disk; /* until 309dca309fc3 ("block: store a block_device pointer in struct bio") */
	unsigned int bi_opf;
	struct bvec_iter bi_iter;
	void *bi_private;
	struct blkcg_gq *bi_blkg;
};
struct request {
	struct bio *bio;
};
KERNEL_TYPES_END
#define BLKG struct blkcg_gq

LENS_INLINE struct gendisk *disk_of(struct bio *bio)
{
	struct block_device *device;

	if (KERNEL_HAS(bio, bi_disk))
		return KREAD(bio, bi_disk);
	device = KREAD(bio, bi_bdev);
	return KREAD(device, bd_disk);
}
#endif

#define BIOS_A_REQUEST LENS_LOOP(512, 128)

enum block_events { EVENT_REQUEST = LENS_EVENT(0) };
enum block_operation { OPERATION_READ, OPERATION_WRITE, OPERATION_FLUSH, OPERATION_DISCARD, OPERATION_OTHER };

struct block_request {
	char device[22];
	u8 operation;
	u8 writeback;
};

LENS_EXPORT(enum, block_events);
LENS_EXPORT(enum, block_operation);
LENS_EXPORT(struct, block_request);

struct queued_bio {
	struct lens_origin origin;
	u64 queued, issued;
	u32 merged_bytes; /* of the same issuer's bios before it in the request */
	u16 operation;
	u16 writeback;
};

LENS_PENDING(bios, struct queued_bio, 32768)
LENS_MAP(flushers, MAP_HASH, u64, u8, 1024); /* the tasks that are writing back the page cache */

LENS_INLINE enum block_operation operation_of(struct bio *bio)
{
	enum { READ_ = 0, WRITE_ = 1, DISCARD_ = 3, SECURE_ERASE_ = 5 };
	u8 operation = KREAD(bio, bi_opf);

	if (!KREAD(bio, bi_iter.bi_size)) /* a flush is an empty write */
		return operation == WRITE_ ? OPERATION_FLUSH : OPERATION_OTHER;
	if (operation == DISCARD_ || operation == SECURE_ERASE_)
		return OPERATION_DISCARD;
	return operation & WRITE_ ? OPERATION_WRITE : operation == READ_ ? OPERATION_READ : OPERATION_OTHER;
}

LENS_INLINE bool same_issuer(struct queued_bio *one, struct queued_bio *other)
{
	return one->origin.owner == other->origin.owner && one->origin.tid == other->origin.tid &&
	       one->origin.parent.span_id == other->origin.parent.span_id &&
	       one->origin.inside == other->origin.inside && one->writeback == other->writeback;
}

/* Completes one bio of a request that has `left` bytes to complete, and returns how many of them were this bio's.
 * Adjacent bios of one issuer are one event, which the final one records. If `last` is set, no more bios will be
 * visited, so this one takes all the remaining bytes. */
LENS_FUNC u32 complete_bio(u64 address, u32 left, int status, int last)
{
	struct bio *bio = (void *)address;
	u32 size = KREAD(bio, bi_iter.bi_size), taken = size < left && !last ? size : left;
	struct queued_bio *queued = bios_find(address), *next = NULL;
	struct lens_state *lens = lens_state();

	if (!queued || !lens || (size && !taken)) /* SCSI completes no bytes before it retries or fails */
		return taken;
	if (taken < left)
		next = bios_find((u64)KREAD(bio, bi_next));
	if (next && same_issuer(queued, next)) {
		next->merged_bytes = queued->merged_bytes + taken;
		if (queued->queued < next->queued)
			next->queued = queued->queued;
	} else {
		struct gendisk *disk = disk_of(bio);
		struct lens_event event;
		struct block_request *request = LENS_DETAIL(&event, struct block_request);

		/* A flush is never issued itself: the kernel sends one of its own on behalf of all that are
		 * waiting. */
		lens_begin(&event, EVENT_REQUEST, &queued->origin, queued->issued ?: queued->queued);
		event.size = queued->merged_bytes + taken;
		event.queue_ns = event.start > queued->queued ? event.start - queued->queued : 0;
		event.key.series.error = status;
		bpf_probe_read_kernel_str(request->device, sizeof(request->device), &disk->disk_name);
		request->operation = queued->operation;
		request->writeback = queued->writeback;
		lens_record(lens, &event);
	}
	queued->merged_bytes = 0;
	if (taken >= size)
		bios_forget(address);
	return taken;
}

/* The status is a negative errno on older kernels and a blk_status_t on newer ones. */
LENS_HOOK(block_rq_complete, struct request *request, int status, u32 bytes)
{
	struct request *request = args->request;
	struct bio *bio = KREAD(request, bio);
	u32 left = args->bytes;

	NO_UNROLL
	for (int i = 1; i <= BIOS_A_REQUEST && bio; i++) {
		left -= complete_bio((u64)bio, left, args->status, i == BIOS_A_REQUEST);
		if (!left)
			break;
		bio = KREAD(bio, bi_next);
	}
	return 0;
}

/* Bios that end without a request: those of stacked devices, and those refused. NVMe multipath also reports
 * a bio here just before its request completes. */
LENS_HOOK(block_bio_complete, struct request_queue *queue, struct bio *bio)
{
	u64 bio = (u64)args->bio;
	struct queued_bio *queued = bios_find(bio);

	if (queued && !queued->issued)
		bios_forget(bio);
	return 0;
}

LENS_FUNC u64 issue_bios(u64 address, u64 now)
{
	NO_UNROLL
	for (int i = 0; i < 16 && address; i++) {
		struct queued_bio *queued = bios_find(address);
		struct bio *bio = (void *)address;

		if (queued)
			queued->issued = now;
		address = (u64)KREAD(bio, bi_next);
	}
	return address;
}

LENS_INLINE int issue(struct request *request)
{
	u64 bio = (u64)KREAD(request, bio), now = bpf_ktime_get_boot_ns();

	NO_UNROLL
	for (int i = 0; i < BIOS_A_REQUEST / 16 && bio; i++)
		bio = issue_bios(bio, now);
	return 0;
}

/* Forgets an earlier bio at this address, so that the new one does not inherit its owner. If the earlier one had
 * been issued, its completion was missed. */
LENS_FUNC int forget_reused(u64 address)
{
	struct queued_bio *stale = bios_find(address);
	struct lens_state *lens = lens_state();

	if (!stale)
		return 0;
	if (stale->issued && lens)
		lens_drop(lens, DROP_NEVER_COMPLETED);
	bios_forget(address);
	return 0;
}

LENS_INLINE int split(struct bio *front)
{
	u64 address = (u64)front, whole = (u64)KREAD(front, bi_private);
	struct queued_bio *queued = bios_find(whole);
	struct lens_state *lens = lens_state();

	forget_reused(address);
	if (queued && lens)
		bios_keep(lens, address, queued);
	return 0;
}

/* Finds a bio's owner, and returns whether that is watched. If a kernel thread is writing back, or working for a
 * cgroup (a throttled bio, a loop device), the owner is the bio's cgroup. */
LENS_INLINE bool find_issuer(struct lens_state *lens, struct bio *bio, struct queued_bio *queued)
{
	if (CURRENT_FIELD(flags) & PF_KTHREAD) {
		BLKG *group = (void *)KREAD(bio, bi_blkg);
		struct cgroup_subsys_state *blkcg = (void *)KREAD(group, blkcg);
		bool flushing = bpf_map_lookup_elem(MAP(flushers), &(u64){bpf_get_current_task()});

		if (flushing || KREAD(blkcg, parent)) {
			queued->writeback = flushing;
			return lens_cgroup_origin(lens, KREAD(blkcg, cgroup), &queued->origin);
		}
	}
	return lens_origin(lens, &queued->origin);
}

LENS_INLINE int queue(struct bio *bio)
{
	struct queued_bio queued = {};
	struct lens_state *lens = lens_state();
	u64 address = (u64)bio;

	forget_reused(address);
	if (lens && find_issuer(lens, bio, &queued) && (queued.operation = operation_of(bio)) != OPERATION_OTHER) {
		queued.writeback &= queued.operation == OPERATION_WRITE;
		lens_read_enclosure(lens, &queued.origin);
		queued.queued = bpf_ktime_get_boot_ns();
		bios_keep(lens, address, &queued);
	}
	return 0;
}

/* Each of these three tracepoints lost its first argument, the queue, in Linux 5.11 or a backport. */
LENS_HOOK(block_rq_issue, struct request *request)
{
	return issue(args->request);
}
LENS_HOOK(block_rq_issue, struct request_queue *queue, struct request *request)
{
	return issue(args->request);
}
LENS_HOOK(block_split, struct bio *bio, u32 sector)
{
	return split(args->bio);
}
LENS_HOOK(block_split, struct request_queue *queue, struct bio *bio, u32 sector)
{
	REQUIRE_ARGUMENT(sector);
	return split(args->bio);
}
LENS_HOOK(block_bio_queue, struct bio *bio)
{
	return queue(args->bio);
}
LENS_HOOK(block_bio_queue, struct request_queue *queue, struct bio *bio)
{
	return queue(args->bio);
}

LENS_HOOK(writeback_written, struct bdi_writeback *writeback, struct wb_writeback_work *work)
{
	u64 task = bpf_get_current_task();

	bpf_map_delete_elem(MAP(flushers), &task);
	return 0;
}

LENS_HOOK(writeback_start, struct bdi_writeback *writeback, struct wb_writeback_work *work)
{
	u64 task = bpf_get_current_task();
	u8 yes = true;

	bpf_map_update_elem(MAP(flushers), &task, &yes, MAP_REPLACE);
	return 0;
}
