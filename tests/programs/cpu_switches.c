/* For each line of input, two threads wake each other through pipes. Prints the CPU time of one switch in
 * nanoseconds, from the quickest of several bursts. */
#include <pthread.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { BURSTS = 20, TRIPS = 5000 };

static int there[2], back[2];

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

static void *answer(void *unused)
{
	for (char byte; read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1;)
		;
	return unused;
}

int main(void)
{
	pthread_t other;
	char byte = 0;

	if (pipe(there) || pipe(back) || pthread_create(&other, NULL, answer, NULL))
		return 1;
	while (getchar() != EOF) {
		double best = 1e18;

		for (int burst = 0; burst < BURSTS; burst++) {
			double start = now(), took;

			for (int trip = 0; trip < TRIPS; trip++)
				if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1)
					return 1;
			took = now() - start;
			best = took < best ? took : best;
		}
		printf("%.1f\n", best / TRIPS / 2);
		fflush(stdout);
	}
	return 0;
}
