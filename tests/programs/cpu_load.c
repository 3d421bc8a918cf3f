/* cpu_load WORK THREADS SECONDS: keeps threads busy, with 0 seconds until it is killed. WORK is
 *   spin    compute
 *   nap     compute a little between short sleeps
 *   zeros   read /dev/zero
 *   yield   call sched_yield
 * Built with -fopenmp, its threads are OpenMP's, and with CALLERS in the environment so many threads each start a
 * team. */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const char *kind;
static double end;
static int threads;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void *work(void *unused)
{
	static char buffer[1 << 22];
	int zeros = open("/dev/zero", O_RDONLY);

	while (!end || now() < end) {
		if (!strcmp(kind, "zeros") && read(zeros, buffer, sizeof(buffer)) < 0)
			abort();
		if (!strcmp(kind, "nap"))
			usleep(2000);
		for (int i = 0; i < 1000 && !strcmp(kind, "yield"); i++)
			sched_yield();
		for (volatile int i = 0; i < 10000; i++)
			;
	}
	return unused;
}

static void *work_in_team(void *unused)
{
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
#else
	for (pthread_t thread; --threads;)
		pthread_create(&thread, NULL, work, NULL);
#endif
	work(NULL);
	return unused;
}

/* Built as a library, this can be called to have that library start the threads. */
int main(int count, char **arguments)
{
	int callers = getenv("CALLERS") ? atoi(getenv("CALLERS")) : 0;
	pthread_t caller;

	kind = arguments[1];
	threads = atoi(arguments[2]);
	end = atof(arguments[3]) ? now() + atof(arguments[3]) : 0;
	for (int i = 0; i < callers; i++)
		pthread_create(&caller, NULL, work_in_team, NULL);
	if (callers)
		pthread_join(caller, NULL);
	else
		work_in_team(NULL);
	return 0;
}
