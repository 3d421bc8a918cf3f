/* Creates and writes the process context (OTEP 4719) and the span log. A process has one of each.
 *
 * A forked child inherits neither mapping. It makes its own at first need, because servers written
 * in C fork without running Python's fork handlers. */
#include <endian.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "publisher.h"

#define CONTEXT_NAME "OTEL_CTX"
#define LOG_SIZE (sizeof(struct span_log) + SPAN_LOG_CAPACITY * sizeof(struct span_log_record))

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
static struct span_log *ring;
static int ring_fd = -1;
static struct stat ring_file;

static char *payload;
static size_t payload_size;
static char service_name[sizeof ring->service_name];
static struct sockaddr_un handover = {.sun_family = AF_UNIX};

static uint64_t boot_time(void)
{
	struct timespec now;
	clock_gettime(CLOCK_BOOTTIME, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static int create_memfd(const char *name, size_t size)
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

static void *map(int fd, size_t size, int flags)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);
	if (memory == MAP_FAILED)
		return NULL;
	madvise(memory, size, MADV_DONTFORK);
	return memory;
}

static void map_context(void)
{
	int fd = create_memfd(CONTEXT_NAME, sizeof *context);
	context = map(fd, sizeof *context, fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_PRIVATE);
	if (fd >= 0)
		close(fd);
	if (context)
		*context = (struct process_context){.signature = CONTEXT_NAME, .version = 2};
}

/* Creates the span log. Its descriptor stays open, because a reader needs less privilege for
 * /proc/PID/fd than for /proc/PID/map_files. */
static void map_ring(void)
{
	int fd = create_memfd(SPAN_LOG_NAME, LOG_SIZE);
	if (fd < 0)
		return;
	/* A program started without its standard streams must not print into the ring. */
	ring_fd = fcntl(fd, F_DUPFD_CLOEXEC, 3);
	close(fd);
	fcntl(ring_fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
	fstat(ring_fd, &ring_file);
	ring = map(ring_fd, LOG_SIZE, MAP_SHARED);
	if (!ring)
		return;
	ring->version = SPAN_LOG_VERSION;
	ring->record_size = sizeof(struct span_log_record);
	ring->capacity = SPAN_LOG_CAPACITY;
	ring->pid = getpid();
	__atomic_thread_fence(__ATOMIC_RELEASE);
	memcpy(ring->magic, SPAN_LOG_MAGIC, sizeof ring->magic);
}

/* Sends the log's descriptor to the agent's socket, if one was named. The connection waits in the
 * listener's backlog and keeps the log alive, however soon we exit. */
static void hand_over(void)
{
	size_t length = strlen(handover.sun_path + 1);
	int peer = length ? socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0) : -1;
	if (peer < 0)
		return;
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof ring_fd)];
	} control = {.bytes = {0}};
	control.header.cmsg_len = CMSG_LEN(sizeof ring_fd);
	control.header.cmsg_level = SOL_SOCKET;
	control.header.cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(&control.header), &ring_fd, sizeof ring_fd);
	struct msghdr message = {
		.msg_iov = &(struct iovec){"L", 1},
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = sizeof control,
	};
	if (connect(peer, (void *)&handover, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0)
		sendmsg(peer, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
	close(peer);
}

/* Publishes the current payload and service name. `published` is 0 during the update, so that readers
 * can detect it. */
static void write_description(void)
{
	if (ring)
		memcpy(ring->service_name, service_name, sizeof service_name);
	if (!context)
		return;
	uint64_t before = context->published, now = boot_time();
	context->published = 0;
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	context->payload = payload;
	context->payload_size = payload_size;
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	context->published = now > before ? now : before + 1;
	prctl(PR_SET_VMA, PR_SET_VMA_ANON_NAME, context, sizeof *context, CONTEXT_NAME);
}

/* Returns the span log, or NULL if none could be made. The first call in a process makes the log and
 * the process context. */
struct span_log *process_log(void)
{
	if (!mapped) {
		mapped = true;
		map_ring(); /* first, so that whoever finds the process context finds the log too */
		map_context();
		write_description();
		if (ring)
			hand_over();
	}
	return ring;
}

/* Keeps a copy of the payload and both names, and publishes them. Returns false if out of memory. */
bool process_describe(const char *bytes, size_t size, const char *name, const char *socket_name)
{
	char *previous = payload, *copy = malloc(size);
	if (!copy)
		return false;
	payload = memcpy(copy, bytes, size);
	payload_size = size;
	strncpy(service_name, name, sizeof service_name - 1);
	strncpy(handover.sun_path + 1, socket_name, sizeof handover.sun_path - 2);
	if (mapped)
		write_description();
	process_log();
	free(previous);
	return true;
}

/* Forgets the parent's log and context, in a forked child. */
void process_forked(void)
{
	/* The application may have closed the descriptor, and opened a file of its own in its place. */
	struct stat file;
	if (fstat(ring_fd, &file) == 0 && file.st_dev == ring_file.st_dev && file.st_ino == ring_file.st_ino)
		close(ring_fd);
	ring_fd = -1;
	ring = NULL;
	context = NULL;
	mapped = false;
	generation++;
}

/* Fills in the record's sequence, tag and time, makes its ids big-endian, and appends it to the log. */
void log_append(enum span_log_kind kind, unsigned flags, uint32_t tid, struct span_log_record record)
{
	struct span_log *log = process_log();
	if (!log)
		return;
	uint64_t n = log->head;
	record.sequence = n + 1;
	record.tag = tid | kind << SPAN_LOG_KIND_SHIFT | flags << SPAN_LOG_FLAGS_SHIFT;
	record.time = boot_time();
	record.span_id = htobe64(record.span_id);
	record.parent_id = htobe64(record.parent_id);
	record.trace_id[0] = htobe64(record.trace_id[0]);
	record.trace_id[1] = htobe64(record.trace_id[1]);
	__atomic_thread_fence(__ATOMIC_RELEASE); /* the last head is seen before this slot changes */
	log->records[n % SPAN_LOG_CAPACITY] = record;
	__atomic_store_n(&log->head, n + 1, __ATOMIC_RELEASE);
}
