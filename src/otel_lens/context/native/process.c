/* Creates and writes the process context (OTEP 4719).
 *
 * A forked child does not inherit it. It makes its own at first need, because servers written in C fork without
 * running Python's fork handlers. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "publisher.h"

#define CONTEXT_NAME "OTEL_CTX"

enum { MEMFD_CLOEXEC = 1, MEMFD_ALLOW_SEALING = 2, MEMFD_NOEXEC_SEAL = 8 };

struct process_context {
	char signature[8];
	uint32_t version, payload_size;
	uint64_t published;
	const char *payload;
};

unsigned long generation;

static bool mapped;
static volatile struct process_context *context;
static char *payload;
static size_t payload_size;

int create_memfd(const char *name, size_t size)
{
	int flags = MEMFD_CLOEXEC | MEMFD_ALLOW_SEALING;
	int fd = syscall(SYS_memfd_create, name, flags | MEMFD_NOEXEC_SEAL);
	if (fd < 0)
		fd = syscall(SYS_memfd_create, name, flags);
	if (fd >= 0 && ftruncate(fd, size) < 0) {
		close(fd);
		return -1;
	}
	return fd;
}

static void map_context(void)
{
	int fd = create_memfd(CONTEXT_NAME, sizeof *context),
	    flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_PRIVATE;
	struct process_context *memory = mmap(NULL, sizeof *context, PROT_READ | PROT_WRITE, flags, fd, 0);
	if (fd >= 0)
		close(fd);
	if (memory == MAP_FAILED)
		return;
	madvise(memory, sizeof *context, MADV_DONTFORK);
	*memory = (struct process_context){.signature = CONTEXT_NAME, .version = 2};
	context = memory;
}

/* Publishes the current payload. `published` is 0 during the update, so that readers can detect it. */
static void write_description(void)
{
	if (!context)
		return;
	uint64_t before = context->published, now = clock_ns(CLOCK_BOOTTIME);
	context->published = 0;
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	context->payload = payload;
	context->payload_size = payload_size;
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	context->published = now > before ? now : before + 1;
	prctl(PR_SET_VMA, PR_SET_VMA_ANON_NAME, context, sizeof *context, CONTEXT_NAME);
}

/* The first call in a process makes the process context. */
void process_publish(void)
{
	if (!mapped) {
		mapped = true;
		map_context();
		write_description();
	}
}

/* Keeps a copy of the payload, and publishes it. Returns false if out of memory. */
bool process_describe(const char *bytes, size_t size)
{
	char *previous = payload, *copy = malloc(size);
	if (!copy)
		return false;
	payload = memcpy(copy, bytes, size);
	payload_size = size;
	write_description();
	process_publish();
	free(previous);
	return true;
}

/* Forgets the parent's context, in a forked child. */
void process_forked(void)
{
	context = NULL;
	mapped = false;
	generation++;
}
