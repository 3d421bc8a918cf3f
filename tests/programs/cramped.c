/* cramped PLACE PROGRAM...: starts the program from a small stack, or a shell from a handler that interrupted
 * `free`. With any other PLACE, it prints the page size from the auxiliary vector. */
#define _GNU_SOURCE
#include <elf.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static char **command, *crowded[4001];

static void *spawn(void *unused)
{
	pid_t pid;
	if (!posix_spawn(&pid, command[0], NULL, NULL, command, crowded))
		waitpid(pid, NULL, 0);
	return NULL;
}

static void *idle(void *unused)
{
	pause();
	return NULL;
}

static void replace(int signal)
{
	execve(command[0], command, crowded);
}

static void report_crash(int signal)
{
	_exit(system("echo crashed"));
}

int main(int count, char **arguments, char **environment)
{
	pthread_t thread;
	pthread_attr_t small;
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN);
	command = arguments + 2;
	for (int i = 0; i < 4000; i++)
		crowded[i] = "A=b";

	if (!strcmp(arguments[1], "thread")) {
		pthread_create(&thread, &small, spawn, NULL);
		pthread_join(thread, NULL);
	} else if (!strcmp(arguments[1], "handler")) {
		enum { GUARD = 65536, SIZE = 24576 };
		char *area = mmap(NULL, GUARD + SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		mprotect(area + GUARD, SIZE, PROT_READ | PROT_WRITE);
		sigaltstack(&(stack_t){.ss_sp = area + GUARD, .ss_size = SIZE}, NULL);
		sigaction(SIGUSR1, &(struct sigaction){.sa_handler = replace, .sa_flags = SA_ONSTACK}, NULL);
		raise(SIGUSR1);
	} else if (!strcmp(arguments[1], "crash")) {
		/* With a second thread, `free` holds a lock when it aborts. */
		pthread_create(&thread, &small, idle, NULL);
		signal(SIGABRT, report_crash);
		alarm(10);
		void *volatile block = malloc(4096), *volatile after = malloc(4096);
		free(block);
		free(block);
		free(after);
	} else {
		/* Some runtimes find the auxiliary vector by walking past the environment. */
		while (*environment++)
			;
		for (Elf64_auxv_t *entry = (Elf64_auxv_t *)environment; entry->a_type; entry++)
			if (entry->a_type == AT_PAGESZ)
				printf("%lu\n", entry->a_un.a_val);
	}
}
