/* Publishes a process context and thread contexts, good or bad, on command.
 *
 * Prints "ready PID", runs each argument as a command, then each line of its input, and answers each with
 * one line. THREAD is 0, the main thread, to 63; a thread starts when it is first named.
 *
 *   publish FAULT HEX       FAULT is none, torn, oversized, version, signature or unmapped
 *   churn HEX HEX           publishes the two in turn, for ever, through one buffer
 *   load PATH, unload       the library that holds the variable; the last one loaded is the one written
 *   chroot PATH
 *   on THREAD span TRACE_ID SPAN_ID FLAGS VALID
 *   on THREAD point ADDRESS sets the variable itself: 0 for no span, 8 for unmapped memory
 *   on THREAD connect PORT  to 127.0.0.1; answers with errno, or 0
 *   on THREAD where         answers with the thread's id and thread pointer, and touches no TLS
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define THREADS 64
#define MAX_PAYLOAD (1 << 17)
#define fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)

static volatile struct header {
	char signature[8];
	uint32_t version, size;
	uint64_t time, payload;
} *header;

static struct thread {
	sem_t go;
	int started;
	struct {
		uint8_t trace_id[16], span_id[8], valid, flags;
		uint16_t attributes_size;
	} record;
} threads[THREADS];

static sem_t done;
static uint8_t payload[MAX_PAYLOAD];

#ifdef LOADS_LIBRARY
static void *library;
static void **(*publisher_variable)(void);
#else
void **publisher_variable(void);
#endif

static void require(int condition, const char *what)
{
	if (!condition) {
		fprintf(stderr, "publisher: %s failed (errno %d)\n", what, errno);
		exit(2);
	}
}

static const char *word(void)
{
	const char *next = strtok(NULL, " \n");
	return next ? next : "";
}

static size_t unhex(const char *text, uint8_t *bytes, size_t limit)
{
	size_t size = strlen(text) / 2;
	require(size <= limit, "fitting the bytes");
	for (size_t i = 0; i < size; i++)
		bytes[i] = strtol((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
	return size;
}

static void publish(const char *fault, const char *hex)
{
	static uint64_t last;
	struct timespec now;

	if (!header) {
		int file = syscall(SYS_memfd_create, "OTEL_CTX", 1 /* MFD_CLOEXEC */);
		require(file >= 0 && !ftruncate(file, sizeof *header), "memfd_create");
		header = mmap(NULL, sizeof *header, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
		require(header != MAP_FAILED && !madvise((void *)header, sizeof *header, MADV_DONTFORK), "mmap");
		close(file);
	}
	header->time = 0;
	fence();
	size_t size = unhex(hex, payload, sizeof payload);
	memcpy((void *)header->signature, strcmp(fault, "signature") ? "OTEL_CTX" : "OTEL_XXX", 8);
	header->version = strcmp(fault, "version") ? 2 : 99;
	header->size = strcmp(fault, "oversized") ? size : UINT32_MAX;
	header->payload = strcmp(fault, "unmapped") ? (uintptr_t)payload : 8;
	fence();
	clock_gettime(CLOCK_BOOTTIME, &now);
	uint64_t time = now.tv_sec * 1000000000ull + now.tv_nsec;
	last = time > last ? time : last + 1;
	if (strcmp(fault, "torn"))
		header->time = last;
	prctl(0x53564d41 /* PR_SET_VMA */, 0 /* PR_SET_VMA_ANON_NAME */, header, sizeof *header, "OTEL_CTX");
}

static void *churn(void *texts)
{
	for (unsigned turn = 0;; turn++) {
		publish("none", ((char **)texts)[turn % 2]);
		usleep(20);
	}
	return NULL;
}

static int connect_to(int port)
{
	struct sockaddr_in peer = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
	int client = socket(AF_INET, SOCK_STREAM, 0);
	int error = connect(client, (struct sockaddr *)&peer, sizeof peer) ? errno : 0;
	close(client);
	return error;
}

static void act(struct thread *self)
{
	const char *verb = word();

	if (!strcmp(verb, "span")) {
		*publisher_variable() = NULL;
		fence();
		unhex(word(), self->record.trace_id, 16);
		unhex(word(), self->record.span_id, 8);
		self->record.flags = atoi(word());
		self->record.valid = atoi(word());
		fence();
		*publisher_variable() = &self->record;
		puts("ok");
	} else if (!strcmp(verb, "point")) {
		*publisher_variable() = (void *)strtoul(word(), NULL, 0);
		puts("ok");
	} else if (!strcmp(verb, "connect")) {
		printf("%d\n", connect_to(atoi(word())));
	} else {
		require(!strcmp(verb, "where"), verb);
		printf("%ld %lu\n", syscall(SYS_gettid), (unsigned long)__builtin_thread_pointer());
	}
}

static void *serve(void *self)
{
	for (;;) {
		while (sem_wait(&((struct thread *)self)->go)) {
		}
		act(self);
		sem_post(&done);
	}
	return NULL;
}

static void act_on(unsigned number)
{
	pthread_t handle;

	require(number < THREADS, "choosing a thread");
	struct thread *thread = &threads[number];
	if (!number) {
		act(thread);
		return;
	}
	if (!thread->started++)
		require(!sem_init(&thread->go, 0, 0) && !pthread_create(&handle, NULL, serve, thread), "a new thread");
	sem_post(&thread->go);
	while (sem_wait(&done)) {
	}
}

static void obey(char *line)
{
	const char *verb = strtok(line, " \n");

	require(verb != NULL, "reading a command");
	if (!strcmp(verb, "on")) {
		act_on(atoi(word()));
		return;
	}
	if (!strcmp(verb, "publish")) {
		const char *fault = word();
		publish(fault, word());
	} else if (!strcmp(verb, "churn")) {
		static char *texts[2];
		pthread_t handle;
		texts[0] = strdup(word());
		texts[1] = strdup(word());
		publish("none", texts[1]);
		require(!pthread_create(&handle, NULL, churn, texts), verb);
#ifdef LOADS_LIBRARY
	} else if (!strcmp(verb, "load")) {
		library = dlopen(word(), RTLD_LAZY | RTLD_LOCAL);
		require(library != NULL, library ? verb : dlerror());
		publisher_variable = dlsym(library, "publisher_variable");
	} else if (!strcmp(verb, "unload")) {
		require(!dlclose(library), verb);
#endif
	} else {
		require(!strcmp(verb, "chroot") && !chroot(word()), verb);
	}
	puts("ok");
}

int main(int count, char **arguments)
{
	char *line = NULL;
	size_t capacity = 0;

	setvbuf(stdout, NULL, _IOLBF, 0);
	sem_init(&done, 0, 0);
	printf("ready %d\n", getpid());
	for (int i = 1; i < count; i++)
		obey(arguments[i]);
	while (getline(&line, &capacity, stdin) > 0)
		obey(line);
	return 0;
}
