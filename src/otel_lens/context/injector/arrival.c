/* Puts the environment back as the parent gave it, before the program's own code runs. */
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <unistd.h>

#include "injector.h"

bool active;
char library[PATH_MAX], folder[PATH_MAX], handover[128];
const char *libdl = library;

/* Returns the value in a NAME=VALUE entry if it has that name, or else NULL. It calls nothing, because a
 * sanitizer or an allocator may need `getenv` before its own string functions work. */
const char *value_in(const char *entry, const char *name)
{
	while (*name && *entry == *name)
		entry++, name++;
	return !*name && *entry == '=' ? entry + 1 : NULL;
}

const char *lookup(char *const environment[], const char *name)
{
	const char *value = NULL;
	for (; environment && *environment && !value; environment++)
		value = value_in(*environment, name);
	return value;
}

/* Removes an entry, and blanks it, for programs that read their environment from /proc. */
static void erase(char **entry)
{
	memset(*entry, 0, strlen(*entry));
	for (; *entry; entry++)
		entry[0] = entry[1];
}

/* Removes the LD_PRELOAD that was added for the library, or takes the library off the end of the only one.
 * Returns false if it is not there. */
static bool leave_preload(void)
{
	const char *first = lookup(environ, PRELOAD);
	for (char **entry = environ; *entry; entry++) {
		char *value = (char *)value_in(*entry, PRELOAD);
		char *others_end = value ? strrchr(value, ':') : NULL;
		if (!value || strcmp(others_end ? others_end + 1 : value, library))
			continue;
		if (others_end && value == first)
			memset(others_end, 0, strlen(others_end));
		else
			erase(entry);
		return true;
	}
	return false;
}

static void take_handover(void)
{
	for (char **entry = environ; *entry; entry++) {
		const char *value = value_in(*entry, HANDOVER);
		if (value) {
			strncpy(handover, value, sizeof handover - 1);
			return erase(entry);
		}
	}
}

static char **end_of_environment(void)
{
	char **end = environ;
	while (end && *end)
		end++;
	return end;
}

static int find_libdl(struct dl_phdr_info *object, size_t size, void *unused)
{
	if (strstr(object->dlpi_name, "/libdl.so"))
		libdl = object->dlpi_name;
	return libdl != library;
}

__attribute__((constructor)) static void arrive(int count, char **arguments)
{
	int saved = errno;
	Dl_info self;
	find_next_functions();
	dl_iterate_phdr(find_libdl, NULL);
	if (dladdr(library, &self) && strchr(self.dli_fname, '/')) {
		strncpy(library, self.dli_fname, sizeof library - 1);
		memcpy(folder, library, strrchr(library, '/') - library);
		char **end = end_of_environment();
		if (environ && leave_preload()) {
			take_handover();
			/* Some runtimes expect the auxiliary vector next, so the two spare slots join it. */
			if (end_of_environment() + 2 == end)
				end[-1] = (char *)AT_IGNORE;
			prepare_runtimes(arguments);
			active = true;
		}
	}
	errno = saved;
}
