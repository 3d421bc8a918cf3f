/* dns_lookups FOLDER: with that folder as its /etc, looks up each line of its input and prints the result.
 * An empty line asks for no name at all. */
#define _GNU_SOURCE
#include <netdb.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>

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
		int result;

		name[strcspn(name, "\n")] = 0;
		result = getaddrinfo(*name ? name : NULL, "80", &hints, &found);
		if (!result)
			freeaddrinfo(found);
		printf("%d\n", result);
	}
	return 0;
}
