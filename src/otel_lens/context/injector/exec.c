/* Wraps each function of the C library that starts a program, to take the injector along. glibc's own
 * calls from one of them to another cannot be wrapped, so all are here. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "injector.h"

/* An environment is copied on the stack, which may be a thread's small one. */
enum { MOST_VARIABLES = 4096, LONGEST_VALUE = 16384 };
/* Enough stack for looking at a program's file, or for the C library to start it. */
enum { WORKING_ROOM = 8192, SMALLEST_PAGE = 4096 };
/* The kernel's limit on one argument. */
enum { LONGEST_ARGUMENT = 131072 };

static struct {
	typeof(&execve) execve, execvpe;
	typeof(&fexecve) fexecve;
	typeof(&posix_spawn) posix_spawn, posix_spawnp;
	typeof(&system) system;
	typeof(&popen) popen;
} next;

/* Before 2.36, glibc's `dlsym` gives the oldest version, which treats a script with no #! differently. */
static void *find_spawn(const char *name)
{
#ifdef __x86_64__
	return dlvsym(RTLD_NEXT, name, "GLIBC_2.15");
#else
	return dlsym(RTLD_NEXT, name);
#endif
}

/* The wrappers call it too, as another library's constructor may start a program before ours has run. */
void find_next_functions(void)
{
	if (next.popen)
		return;
	next.execve = dlsym(RTLD_NEXT, "execve");
	next.execvpe = dlsym(RTLD_NEXT, "execvpe");
	next.fexecve = dlsym(RTLD_NEXT, "fexecve");
	next.posix_spawn = find_spawn("posix_spawn");
	next.posix_spawnp = find_spawn("posix_spawnp");
	next.system = dlsym(RTLD_NEXT, "system");
	next.popen = dlsym(RTLD_NEXT, "popen");
}

/* A call that starts a program, with all its arguments but the environment. */
struct call {
	enum { EXECVE, EXECVPE, FEXECVE, EXECVEAT, SPAWN, SPAWNP } function;
	const char *path;
	char *const *arguments;
	int fd, flags;
	pid_t *pid;
	const posix_spawn_file_actions_t *actions;
	const posix_spawnattr_t *attributes;
	char *const *searcher; /* The environment whose PATH finds the program, if not this process's. */
};

static int make(const struct call *call, char *const environment[])
{
	switch (call->function) {
	case EXECVE:
		return next.execve(call->path, call->arguments, environment);
	case EXECVPE:
		return next.execvpe(call->path, call->arguments, environment);
	case FEXECVE:
		return next.fexecve(call->fd, call->arguments, environment);
	case EXECVEAT:
		return syscall(SYS_execveat, call->fd, call->path, call->arguments, environment, call->flags);
	default:
		return (call->function == SPAWN ? next.posix_spawn : next.posix_spawnp)(
			call->pid, call->path, call->actions, call->attributes, call->arguments, environment);
	}
}

static enum way way_into_descriptor(int fd)
{
	char path[32] = "", *start = path + sizeof path - 1;
	for (unsigned rest = fd; rest || !*start; rest /= 10)
		*--start = '0' + rest % 10;
	static const char descriptors[] = "/proc/self/fd/";
	start -= sizeof descriptors - 1;
	return way_into(AT_FDCWD, memcpy(start, descriptors, sizeof descriptors - 1));
}

static enum way way_into_target(const struct call *call)
{
	if (!call->path)
		return WAY_NONE;
	switch (call->function) {
	case EXECVPE:
	case SPAWNP:
		return way_into_command(call->path, lookup(call->searcher ? call->searcher : environ, "PATH"));
	case FEXECVE:
	case EXECVEAT:
		return *call->path ? way_into(call->fd, call->path) : way_into_descriptor(call->fd);
	default:
		return way_into(AT_FDCWD, call->path);
	}
}

/* Set when the process prepares a seccomp filter, which might kill it for looking at a file. */
static bool is_confined;

EXPORT int prctl(int option, ...)
{
	long values[4];
	va_list rest;
	va_start(rest, option);
	for (int i = 0; i < 4; i++)
		values[i] = va_arg(rest, long);
	va_end(rest);
	if (option == PR_SET_NO_NEW_PRIVS || option == PR_SET_SECCOMP)
		is_confined = true;
	return syscall(SYS_prctl, option, values[0], values[1], values[2], values[3]);
}

/* Returns whether the stack has `size` bytes to spare, besides working room. A signal's own stack has none. */
static bool has_room(size_t size)
{
	if (is_confined)
		return size < SMALLEST_PAGE;
	int saved = errno;
	stack_t stack;
	bool room = !syscall(SYS_sigaltstack, NULL, &stack) && !(stack.ss_flags & SS_ONSTACK);
	/* The kernel reads the mask before it refuses the operation, and so finds a guard page. */
	for (size_t depth = 0; room && depth < size + WORKING_ROOM;) {
		depth += SMALLEST_PAGE;
		room = syscall(SYS_rt_sigprocmask, -1L, (size_t)&stack - depth, NULL, 8L) && errno != EFAULT;
	}
	errno = saved;
	return room;
}

static bool wants_injector(char *const environment[])
{
	return active && !lookup(environment, HANDOVER) && has_room(0);
}

static enum way choose_way(const struct call *call, char *const environment[])
{
	/* These make the loader print the libraries that it loads. */
	if (lookup(environment, "LD_TRACE_LOADED_OBJECTS") || lookup(environment, "LD_DEBUG"))
		return WAY_NONE;
	return is_confined ? WAY_VARIABLES : way_into_target(call);
}

/* A variable to set. Its value is `first`, `separator` and `second`. */
struct setting {
	const char *name, *first, *separator, *second;
};

/* Fills in the variables that the program is to be given, and returns how many there are. */
static int settings_for(const struct call *call, char *const environment[], struct setting *settings)
{
	int count = 0;
	enum way way = choose_way(call, environment);
	if (way == WAY_PRELOAD) {
		const char *own = lookup(environment, PRELOAD);
		settings[count++] = (struct setting){PRELOAD, own ? own : "", own ? ":" : "", library};
	}
	for (const struct runtime *runtime = runtimes; runtime < runtimes + RUNTIMES; runtime++) {
		if (way != WAY_VARIABLES ||
		    !is_launched_by(runtime, call->arguments, lookup(environment, "PATH"), !is_confined))
			continue;
		const char *own = lookup(environment, runtime->variable);
		const char *separator = own && *own ? runtime->separator : "";
		settings[count++] = (struct setting){runtime->variable, runtime->value, separator, own ? own : ""};
	}
	if (count)
		settings[count++] = (struct setting){HANDOVER, handover, "", ""};
	return count;
}

/* For `run`, which starts the first program. Calls `set` with each variable that it is to be given. */
EXPORT void otel_lens_prepare(char *const arguments[], char *const environment[],
                              void (*set)(const char *, const char *, const char *, const char *))
{
	struct setting settings[1 + RUNTIMES];
	struct call call = {EXECVPE, arguments[0], arguments, .searcher = environment};
	int count = settings_for(&call, environment, settings);
	for (struct setting *it = settings; it < settings + count; it++)
		set(it->name, it->first, it->separator, it->second);
}

/* Makes the call with a copy of the environment in which the variables are set. */
static int make_with(const struct call *call, char *const environment[], const struct setting *settings, int count)
{
	size_t entries = 0, size = 0;
	while (environment && environment[entries])
		entries++;
	for (const struct setting *it = settings; it < settings + count; it++)
		size += strlen(it->name) + strlen(it->first) + strlen(it->separator) + strlen(it->second) + 2;
	if (entries > MOST_VARIABLES || size > LONGEST_VALUE || !has_room(entries * sizeof(char *) + size))
		return make(call, environment);

	char *copy[entries + count + 1], text[size], *end = text;
	if (entries)
		memcpy(copy, environment, entries * sizeof *copy);
	for (const struct setting *it = settings; it < settings + count; it++) {
		/* The loader takes the last LD_PRELOAD, so the program's own stays where it is. */
		size_t at = strcmp(it->name, PRELOAD) ? 0 : entries;
		while (at < entries && !value_in(copy[at], it->name))
			at++;
		entries += at == entries;
		copy[at] = end;
		end = stpcpy(stpcpy(end, it->name), "=");
		end = stpcpy(stpcpy(stpcpy(end, it->first), it->separator), it->second) + 1;
	}
	copy[entries] = NULL;
	int result = make(call, copy);
	return (result < 0 ? errno : result) == E2BIG ? make(call, environment) : result;
}

static int start(const struct call *call, char *const environment[])
{
	int saved = errno;
	find_next_functions();
	struct setting settings[1 + RUNTIMES];
	int count = wants_injector(environment) ? settings_for(call, environment, settings) : 0;
	errno = saved;
	return count ? make_with(call, environment, settings, count) : make(call, environment);
}

EXPORT int execve(const char *path, char *const arguments[], char *const environment[])
{
	return start(&(struct call){EXECVE, path, arguments}, environment);
}

EXPORT int execv(const char *path, char *const arguments[])
{
	return start(&(struct call){EXECVE, path, arguments}, environ);
}

EXPORT int execvpe(const char *command, char *const arguments[], char *const environment[])
{
	return start(&(struct call){EXECVPE, command, arguments}, environment);
}

EXPORT int execvp(const char *command, char *const arguments[])
{
	return start(&(struct call){EXECVPE, command, arguments}, environ);
}

EXPORT int fexecve(int fd, char *const arguments[], char *const environment[])
{
	return start(&(struct call){FEXECVE, "", arguments, fd}, environment);
}

EXPORT int execveat(int fd, const char *path, char *const arguments[], char *const environment[], int flags)
{
	return start(&(struct call){EXECVEAT, path, arguments, fd, flags}, environment);
}

/* Makes a call whose arguments are listed up to a NULL, which the environment may follow. */
static int start_listed(struct call call, const char *first, va_list rest, bool has_environment)
{
	size_t count = 0;
	va_list counting;
	va_copy(counting, rest);
	while (va_arg(counting, char *))
		count++;
	va_end(counting);
	char *arguments[count + 2];
	arguments[0] = (char *)first;
	for (size_t i = 1; i <= count + 1; i++)
		arguments[i] = va_arg(rest, char *);
	call.arguments = arguments;
	return start(&call, has_environment ? va_arg(rest, char **) : environ);
}

#define LISTED(name, function, has_environment)                                                         \
	EXPORT int name(const char *path, const char *first, ...)                                       \
	{                                                                                               \
		va_list rest;                                                                           \
		va_start(rest, first);                                                                  \
		int result = start_listed((struct call){function, path}, first, rest, has_environment); \
		va_end(rest);                                                                           \
		return result;                                                                          \
	}

LISTED(execl, EXECVE, false)
LISTED(execle, EXECVE, true)
LISTED(execlp, EXECVPE, false)

EXPORT int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[])
{
	return start(&(struct call){SPAWN, path, arguments, 0, 0, pid, actions, attributes}, environment);
}

EXPORT int posix_spawnp(pid_t *pid, const char *command, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[])
{
	return start(&(struct call){SPAWNP, command, arguments, 0, 0, pid, actions, attributes}, environment);
}

/* Appends text in the shell's single quotes, which takes at most four bytes for each, and two. */
static char *quote(char *end, const char *text)
{
	*end++ = '\'';
	for (; *text; text++)
		end = *text == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, text, 1);
	return stpcpy(end, "'");
}

/* `system` and `popen` take no environment, and other threads may be reading the process's own. So their
 * shell is told to become one that has the injector. Returns that command line, or NULL. It is
 * mapped, because a crash handler may call `system` while `malloc` holds its lock. */
static char *in_injected_shell(const char *command)
{
	int saved = errno;
	find_next_functions();
	bool can = command && wants_injector(environ) &&
	           choose_way(&(struct call){EXECVE, "/bin/sh"}, environ) == WAY_PRELOAD;
	size_t size = can ? 4 * (strlen(handover) + strlen(library) + strlen(command)) + 128 : 0;
	char *line = MAP_FAILED;
	if (can && size < LONGEST_ARGUMENT)
		line = mmap(NULL, LONGEST_ARGUMENT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (line != MAP_FAILED) {
		char *end = quote(stpcpy(line, "export " HANDOVER "="), handover);
		end = quote(stpcpy(end, " " PRELOAD "=\"${" PRELOAD "+$" PRELOAD ":}\""), library);
		end = quote(stpcpy(end, "; exec /bin/sh -c -- "), command);
		strcpy(end, " \"$0\"");
	}
	errno = saved;
	return line == MAP_FAILED ? NULL : line;
}

static void release(char *line)
{
	if (line)
		munmap(line, LONGEST_ARGUMENT);
}

EXPORT int system(const char *command)
{
	char *line = in_injected_shell(command);
	int status = next.system(line ? line : command);
	release(line);
	return status;
}

EXPORT FILE *popen(const char *command, const char *mode)
{
	char *line = in_injected_shell(command);
	FILE *stream = next.popen(line ? line : command, mode);
	release(line);
	return stream;
}
