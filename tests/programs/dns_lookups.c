/* dns_lookups FOLDER: with that folder as its /etc, looks up each line of its input and prints the result.
 * An empty line asks for no name at all, and `cancel` for a lookup in a thread that is cancelled. */
#define _GNU_SOURCE
#include <netdb.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>

static void destroy(int *unused)
{
	puts("destroyed");
}

static void *cancelled(void *unused)
{
	__attribute__((cleanup(destroy))) int guard = 0;
	struct addrinfo *found;

	pthread_cancel(pthread_self()); /* takes effect inside the lookup */
	guard = getaddrinfo("good.test", "80", NULL, &found);
	return NULL;
}

int main(int argc, char **argv)
{
	struct addrinfo hints = {.ai_family = AF_INET}, *found;
	char name[4096];

	if (unshare(CLONE_NEWNS) || mount("", "/", "", MS_REC | MS_PRIVATE, NULL) ||
	    mount(argv[1], "/etc", "", MS_BIND, NULL)) {
		perror("mount");
		return 1;
	}
	setvbuf(stdout, NULL, _IOLBF, 0);
	puts("ready");
	while (fgets(name, sizeof(name), stdin)) {
		pthread_t thread;
		void *ended;
		int result;

		name[strcspn(name, "\n")] = 0;
		if (!strcmp(name, "cancel")) {
			pthread_create(&thread, NULL, cancelled, NULL);
			pthread_join(thread, &ended);
			puts(ended == PTHREAD_CANCELED ? "cancelled" : "returned");
			continue;
		}
		result = getaddrinfo(*name ? name : NULL, "80", &hints, &found);
		if (!result)
			freeaddrinfo(found);
		printf("%d\n", result);
	}
	return 0;
}
