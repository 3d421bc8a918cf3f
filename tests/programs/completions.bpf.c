/* Counts one disk's completed requests, and does nothing that could fail. */
#include "../../src/otel_lens/bpf/loader.h"

KERNEL_TYPES_BEGIN
struct gendisk {
	int major, first_minor;
};
struct request_queue {
	struct gendisk *disk;
};
struct request {
	struct request_queue *q;
};
KERNEL_TYPES_END

LENS_MAP(counts, MAP_HASH, u32, u64, 1); /* by device */

LENS_HOOK(block_rq_complete, struct request *request, int status, u32 bytes)
{
	struct request_queue *queue = KREAD(args->request, q);
	struct gendisk *disk = KREAD(queue, disk);
	u32 device = KREAD(disk, major) << 20 | KREAD(disk, first_minor);
	u64 *count = bpf_map_lookup_elem(MAP(counts), &device);

	if (count)
		ADD(*count, 1);
	return 0;
}
