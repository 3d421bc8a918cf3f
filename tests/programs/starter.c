/* starter HOW PROGRAM ARGUMENT: starts the program through that function of the C library.
 * With no arguments, it prints its environment. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(name) !strcmp(argv[1], name)

int main(int argc, char **argv)
{
	if (argc < 4) {
		for (char **entry = environ; *entry; entry++)
			puts(*entry);
		return 0;
	}
	char *path = argv[2], **words = argv + 2, line[4096];
	int pid, status;
	snprintf(line, sizeof line, "'%s' '%s'", path, words[1]);
	if (IS("execve"))
		execve(path, words, environ);
	if (IS("execv"))
		execv(path, words);
	if (IS("execvp"))
		execvp(path, words);
	if (IS("execvpe"))
		execvpe(path, words, environ);
	if (IS("execl"))
		execl(path, path, words[1], NULL);
	if (IS("execle"))
		execle(path, path, words[1], NULL, environ);
	if (IS("execlp"))
		execlp(path, path, words[1], NULL);
	if (IS("fexecve"))
		fexecve(open(path, O_RDONLY | O_CLOEXEC), words, environ);
#ifdef __GLIBC__
	if (IS("execveat"))
		execveat(open("/", O_PATH | O_CLOEXEC), path + 1, words, environ, 0);
#endif
	if (IS("posix_spawn") && !posix_spawn(&pid, path, NULL, NULL, words, environ))
		return wait(&status) < 0 || status;
	if (IS("posix_spawnp") && !posix_spawnp(&pid, path, NULL, NULL, words, environ))
		return wait(&status) < 0 || status;
	if (IS("system"))
		return !!system(line);
	if (IS("popen"))
		return !!pclose(popen(line, "w"));
	perror(argv[1]);
	return 1;
}
