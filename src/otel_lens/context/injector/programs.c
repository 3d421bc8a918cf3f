/* Decides from a program's file whether the injector can go into it.
 *
 * Files are read by raw system calls, which no other preloaded library wraps, and at which a thread cannot
 * be cancelled. */
#include <elf.h>
#include <fcntl.h>
#include <linux/stat.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "injector.h"

#ifdef __x86_64__
#define MACHINE EM_X86_64
#define GLIBC_LOADER "/ld-linux-x86-64.so.2"
#else
#define MACHINE EM_AARCH64
#define GLIBC_LOADER "/ld-linux-aarch64.so.1"
#endif

/* The kernel reads this much of a script's first line, and follows this many interpreters. */
enum { FIRST_LINE = 256, MOST_INTERPRETERS = 5 };
enum { MOST_DESCRIPTORS = 64 };

static bool read_at(int fd, void *into, size_t size, size_t offset)
{
	return syscall(SYS_pread64, fd, into, size, offset) == (long)size;
}

static bool read_segment(int fd, const Elf64_Ehdr *header, int index, Elf64_Phdr *segment)
{
	return index < header->e_phnum &&
	       read_at(fd, segment, sizeof *segment, header->e_phoff + index * sizeof *segment);
}

static bool is_executable_file(int directory, const char *path, struct stat *file)
{
	return !syscall(SYS_newfstatat, directory, path, file, 0) && S_ISREG(file->st_mode) &&
	       !syscall(SYS_faccessat, directory, path, X_OK);
}

/* Opens a program's file, unless one of the first descriptors has it open already: closing another would drop
 * the process's `fcntl` locks on it. Sets `borrowed` to say which. */
static int open_program(int directory, const char *path, bool *borrowed)
{
	struct statx file, other;
	bool known = !syscall(SYS_statx, directory, path, AT_STATX_DONT_SYNC, STATX_INO, &file);
	for (int fd = 0; known && fd < MOST_DESCRIPTORS; fd++) {
		long flags = syscall(SYS_fcntl, fd, F_GETFL);
		*borrowed = flags >= 0 && !(flags & O_PATH) &&
		            !syscall(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &other) &&
		            other.stx_ino == file.stx_ino && other.stx_dev_major == file.stx_dev_major &&
		            other.stx_dev_minor == file.stx_dev_minor;
		if (*borrowed)
			return fd;
	}
	*borrowed = false;
	return syscall(SYS_openat, directory, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

/* Returns whether the next program could map the library. It may be another user's by then, or have another
 * root. `access` ignores the capabilities that a user other than root loses in an exec. */
static bool library_is_loadable(void)
{
	if (syscall(SYS_faccessat, AT_FDCWD, library, R_OK) || syscall(SYS_faccessat, AT_FDCWD, libdl, R_OK))
		return false;
	int fd = syscall(SYS_openat, AT_FDCWD, library, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	long page = syscall(SYS_mmap, NULL, 1L, (long)(PROT_READ | PROT_EXEC), (long)MAP_PRIVATE, (long)fd, 0L);
	syscall(SYS_close, fd);
	return page != -1 && !syscall(SYS_munmap, page, 1L);
}

/* Decides by the names of the libraries and symbols that a dynamic program uses. */
static enum way way_by_names(int fd, size_t offset, size_t size)
{
	enum { OVERLAP = 32 };
	char names[2048];
	bool has_libc = false, is_go = false;
	for (size_t at = 0; at < size; at += sizeof names - OVERLAP) {
		size_t length = size - at < sizeof names ? size - at : sizeof names;
		if (!read_at(fd, names, length, offset + at))
			return WAY_NONE;
#define HAS(text) memmem(names, length, text, sizeof text - 1)
		/* A sanitizer's runtime must come first, and distrusts code that was built without it. */
		if (HAS("san.so") || HAS("san_init") || HAS("libclang_rt."))
			return WAY_NONE;
		has_libc = has_libc || HAS("libc.so.6");
		is_go = is_go || HAS("_cgo_topofstack");
	}
	/* Go starts programs by raw system calls, where the injector could not follow. */
	return has_libc && !is_go ? WAY_PRELOAD : WAY_VARIABLES;
}

static enum way way_into_elf(int fd, const Elf64_Ehdr *header)
{
	if (header->e_ident[EI_CLASS] != ELFCLASS64 || header->e_machine != MACHINE)
		return WAY_NONE;
	Elf64_Phdr segment, loader = {0}, dynamic = {0};
	for (int i = 0; read_segment(fd, header, i, &segment); i++) {
		if (segment.p_type == PT_INTERP)
			loader = segment;
		else if (segment.p_type == PT_DYNAMIC)
			dynamic = segment;
	}
	if (!loader.p_type)
		return WAY_VARIABLES;
	char end[sizeof GLIBC_LOADER];
	if (!read_at(fd, end, sizeof end, loader.p_offset + loader.p_filesz - sizeof end) ||
	    memcmp(end, GLIBC_LOADER, sizeof end))
		return WAY_NONE;

	size_t names = 0, size = 0;
	Elf64_Dyn entry;
	for (size_t at = 0; at < dynamic.p_filesz && !(names && size); at += sizeof entry) {
		if (!read_at(fd, &entry, sizeof entry, dynamic.p_offset + at))
			return WAY_NONE;
		if (entry.d_tag == DT_STRTAB)
			names = entry.d_un.d_ptr;
		else if (entry.d_tag == DT_STRSZ)
			size = entry.d_un.d_val;
	}
	for (int i = 0; read_segment(fd, header, i, &segment); i++)
		if (segment.p_type == PT_LOAD && names - segment.p_vaddr < segment.p_filesz)
			return way_by_names(fd, names - segment.p_vaddr + segment.p_offset, size);
	return WAY_NONE;
}

/* Returns whether AppArmor seems to have a profile for a program, which might forbid it the library. Only
 * root may ask the kernel, so this goes by the customary names of profiles' files. */
static bool has_profile(const char *path)
{
	static const char profiles[] = "/etc/apparmor.d/";
	static const char *const prefixes[] = {"", "usr.bin.", "usr.sbin.", "bin.", "sbin."};
	const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
	char file[sizeof profiles + sizeof "usr.sbin." + strlen(name)];
	for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
		strcpy(stpcpy(stpcpy(file, profiles), prefixes[i]), name);
		if (!syscall(SYS_faccessat, AT_FDCWD, file, F_OK))
			return true;
	}
	return false;
}

/* The loader ignores LD_PRELOAD in a program that gains capabilities from its file. */
static bool has_capabilities(int fd)
{
	return syscall(SYS_fgetxattr, fd, "security.capability", NULL, 0L) > 0;
}

static bool changes_ids(const struct stat *file)
{
	return (file->st_mode & S_ISUID && file->st_uid != syscall(SYS_getuid)) ||
	       (file->st_mode & S_ISGID && file->st_gid != syscall(SYS_getgid));
}

/* Returns the way into a program, or into the interpreter that its first line names. */
static enum way follow(int directory, const char *path)
{
	union {
		Elf64_Ehdr header;
		char line[FIRST_LINE + 1];
	} start;
	for (int i = 0; i <= MOST_INTERPRETERS; i++, directory = AT_FDCWD) {
		struct stat file;
		if (!is_executable_file(directory, path, &file) || changes_ids(&file))
			return WAY_NONE;
		bool borrowed;
		int fd = open_program(directory, path, &borrowed);
		if (fd < 0)
			return WAY_NONE;
		memset(&start, 0, sizeof start);
		long length = syscall(SYS_pread64, fd, &start, (long)FIRST_LINE, 0L);
		bool is_elf = !memcmp(start.line, ELFMAG, SELFMAG);
		enum way way = is_elf ? way_into_elf(fd, &start.header) : WAY_NONE;
		bool is_restricted = has_profile(path) || has_capabilities(fd);
		if (!borrowed)
			syscall(SYS_close, fd);
		if (is_restricted)
			return WAY_VARIABLES;
		if (is_elf || length < 0)
			return way;
		if (!memcmp(start.line, "#!", 2)) {
			char *interpreter = start.line + 2 + strspn(start.line + 2, " \t");
			interpreter[strcspn(interpreter, " \t\n")] = 0;
			path = interpreter;
		} else if (!memchr(start.line, 0, length)) {
			path = "/bin/sh"; /* The kernel refuses plain text, and `execvp` then gives it to the shell. */
		} else {
			break;
		}
	}
	return WAY_NONE;
}

enum way way_into(int directory, const char *path)
{
	/* With unequal ids the loader would distrust the environment, and not load the library to clean it. */
	if (syscall(SYS_getuid) != syscall(SYS_geteuid) || syscall(SYS_getgid) != syscall(SYS_getegid))
		return WAY_NONE;
	enum way way = follow(directory, path);
	/* The loader splits LD_PRELOAD at the first two, and expands the third. */
	if (way == WAY_PRELOAD && strpbrk(library, " :$"))
		way = WAY_VARIABLES;
	return way && library_is_loadable() ? way : WAY_NONE;
}

/* Returns what `look` makes of the program that `execvp` would find, or 0 if there is none. */
static int look_at_command(const char *command, const char *folders, int (*look)(const char *path, const void *),
                           const void *detail)
{
	struct stat file;
	if (strchr(command, '/'))
		return is_executable_file(AT_FDCWD, command, &file) ? look(command, detail) : 0;
	for (folders = folders ? folders : "/bin:/usr/bin";; folders++) {
		size_t length = strcspn(folders, ":"), size = length + strlen(command) + 2;
		if (size <= PATH_MAX) {
			char path[size];
			strcpy(mempcpy(mempcpy(path, folders, length), "/", !!length), command);
			if (is_executable_file(AT_FDCWD, path, &file))
				return look(path, detail);
		}
		if (!*(folders += length))
			return 0;
	}
}

static int way_into_path(const char *path, const void *unused)
{
	return way_into(AT_FDCWD, path);
}

enum way way_into_command(const char *command, const char *folders)
{
	return look_at_command(command, folders, way_into_path, NULL);
}

static int first_line_names(const char *path, const void *runtime)
{
	char line[FIRST_LINE + 1] = "";
	bool borrowed;
	int fd = open_program(AT_FDCWD, path, &borrowed);
	if (fd < 0)
		return false;
	syscall(SYS_pread64, fd, line, (long)FIRST_LINE, 0L);
	if (!borrowed)
		syscall(SYS_close, fd);
	line[strcspn(line, "\n")] = 0;
	return !memcmp(line, "#!", 2) && ((const struct runtime *)runtime)->is_named_in(line);
}

bool is_script_of(const struct runtime *runtime, const char *command, const char *folders)
{
	return look_at_command(command, folders, first_line_names, runtime);
}
