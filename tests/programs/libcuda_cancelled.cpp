// Cancels a thread inside the call that its argument names, and then makes a call that returns.
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

extern "C" {
int cuInit(unsigned), cuStreamSynchronize(void *), cuGraphLaunch(void *, void *);
int ncclAllReduce(void *, void *, long, int, int, void *, void *);
}

struct Guard {
	~Guard()
	{
		puts("destroyed");
	}
};

static void *work(void *argument)
{
	const char *call = (const char *)argument;
	bool in_nccl = !strcmp(call, "all_reduce");
	void *library = dlopen(in_nccl ? "libnccl.so.2" : "libcuda.so.1", RTLD_NOW);
	int never[2];
	Guard guard;

	if (pipe(never))
		return nullptr;
	((void (*)(int))dlsym(library, "standInHangNext"))(never[0]);
	pthread_cancel(pthread_self()); // takes effect at the library's read()
	if (in_nccl)
		ncclAllReduce(nullptr, nullptr, 1, 0, 0, nullptr, nullptr);
	else if (!strcmp(call, "sync"))
		cuStreamSynchronize(nullptr);
	else
		cuGraphLaunch(nullptr, nullptr);
	return nullptr;
}

int main(int, char **argv)
{
	pthread_t thread;
	void *result;

	cuInit(0);
	pthread_create(&thread, nullptr, work, argv[1]);
	pthread_join(thread, &result);
	puts(result == PTHREAD_CANCELED ? "cancelled" : "returned");
	return cuStreamSynchronize(nullptr);
}
