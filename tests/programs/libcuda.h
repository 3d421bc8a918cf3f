/* The simulated GPUs. The stand-in driver keeps them in the file that LENS_TEST_GPUS names, for the stand-in
 * NVML to read. An empty file is eight idle GPUs. Times are CLOCK_MONOTONIC nanoseconds. */
#pragma once
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define GPUS 8
#define GPU_USERS 64
#define GPU_MEMORY (16ULL << 30)

struct gpu {
	uint64_t lock;
	uint64_t queued_ns; /* the length of all kernels ever launched */
	uint64_t idle_at;   /* when the last of them ends */
	struct {
		uint64_t pid, memory; /* a process that was killed stays here */
	} users[GPU_USERS];
};

static inline uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

static inline struct gpu *gpus_map(void)
{
	const char *path = getenv("LENS_TEST_GPUS");
	size_t size = GPUS * sizeof(struct gpu);
	int fd = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666) : -1;
	void *gpus;

	if (path && ftruncate(fd, size))
		abort();
	gpus = mmap(NULL, size, PROT_READ | PROT_WRITE, path ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, fd, 0);
	close(fd);
	return gpus;
}

static inline void gpu_lock(struct gpu *gpu)
{
	uint64_t began = now_ns(); /* its holder may have been killed */

	while (__atomic_exchange_n(&gpu->lock, 1, __ATOMIC_ACQUIRE) && now_ns() - began < 500000000)
		;
}

static inline void gpu_unlock(struct gpu *gpu)
{
	__atomic_store_n(&gpu->lock, 0, __ATOMIC_RELEASE);
}

/* How long the GPU has run kernels so far. Copies do not count, as in NVML's utilisation. */
static inline uint64_t gpu_busy_ns(struct gpu *gpu)
{
	uint64_t now, busy;

	gpu_lock(gpu);
	now = now_ns();
	busy = gpu->queued_ns - (gpu->idle_at > now ? gpu->idle_at - now : 0);
	gpu_unlock(gpu);
	return busy;
}
