/* THREADS CALLS: threads on one CPU, each launching and copying with arguments that are its own. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int cuInit(unsigned);
int cuLaunchKernel(long, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, long, void *, void *);
int cuMemcpyDtoDAsync_v2(long, long, long, long);

static long calls;

static void *work(void *unused)
{
	long tid = gettid();

	for (long i = 0; i < calls; i++) {
		cuLaunchKernel(0, 0, 1, 1, 1, 1, 1, 0, tid, NULL, NULL);
		cuMemcpyDtoDAsync_v2(0, 0, tid, tid);
		if (i % 64 == 0)
			usleep(1); /* to wake in the middle of another's probe */
	}
	return NULL;
}

int main(int argc, char **argv)
{
	int count = atoi(argv[1]);
	pthread_t threads[count];
	cpu_set_t one;

	calls = atol(argv[2]);
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	if (sched_setaffinity(0, sizeof(one), &one) || cuInit(0))
		return 1;
	for (int i = 0; i < count; i++)
		pthread_create(&threads[i], NULL, work, NULL);
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	return 0;
}
