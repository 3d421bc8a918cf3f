/* ROUNDS CALLS: prints the CPU nanoseconds that a launch took in the best round. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double cpu_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int argc, char **argv)
{
	int (*launch)(long, ...) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel");
	int rounds = atoi(argv[1]), calls = atoi(argv[2]);
	double best = 1e18;

	while (rounds--) {
		double began = cpu_ns(), took;

		for (int i = 0; i < calls; i++)
			launch(1L, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
		took = cpu_ns() - began;
		best = took < best ? took : best;
	}
	printf("%f\n", best / calls);
}
