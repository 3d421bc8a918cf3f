/* Name lookups: calls of getaddrinfo() in the C library. */
#include "lens.h"
#include "mapping.h"
#include "uprobe.h"

#define AI_NUMERICHOST 4
#define NAME_WORDS 32
#define NEW_NAMES_A_SECOND 500
#define MUSL_LOADER 0x2d6c73756d2d646cULL /* "ld-musl-" */

enum dns_events { EVENT_LOOKUP = LENS_EVENT(0) };

struct dns_question {
	u64 name; /* its key in dns_names, or 0 if it was not kept */
};

LENS_EXPORT(enum, dns_events);
LENS_EXPORT(struct, dns_question);

struct lookup {
	struct lens_origin origin;
	u64 start, name, stack;
};

struct name {
	u64 words[NAME_WORDS];
};

struct allowance {
	u64 second, spent;
};

/* By thread. A thread that is killed or cancelled during a lookup leaves its entry behind, which is the first to be evicted. */
LENS_MAP(dns_lookups, MAP_LRU_HASH, u64, struct lookup, 4096);
LENS_MAP(dns_names, MAP_LRU_HASH, u64, struct name, 2048);
LENS_MAP(dns_allowance, MAP_ARRAY, u32, struct allowance, 1);

/* Returns whether a name is a numeric address. An IPv4 address is up to 15 digits and dots, and an IPv6 address has
 * a colon among its first five bytes. */
LENS_FUNC int is_address(u64 name)
{
	char text[17] = {};

	if (bpf_probe_read_user_str(text, sizeof(text), (void *)name) < 0)
		return false;
	for (int i = 0; i < 5; i++)
		if (text[i] == ':')
			return true;
	for (int i = 0; i < 16; i++) {
		if (!text[i])
			return true;
		if (text[i] < '.' || text[i] > '9')
			break;
	}
	return false;
}

/* Stores a name and returns its key, or 0. New names are rate-limited, or a flood of them would fill the totals
 * that all probes share. */
LENS_FUNC u64 keep_name(u64 address)
{
	u64 key = 0, second = bpf_ktime_get_boot_ns() / 1000000000;
	struct allowance *allowance = bpf_map_lookup_elem(MAP(dns_allowance), &key);
	struct name name = {};

	if (!allowance || bpf_probe_read_user_str(&name, sizeof(name), (void *)address) < 0)
		return 0;
	for (int i = 0; i < NAME_WORDS; i++)
		key = (key ^ key >> 32 ^ name.words[i]) * 0x9e3779b97f4a7c15ULL;
	if (bpf_map_lookup_elem(MAP(dns_names), &key))
		return key;
	if (allowance->second != second)
		*allowance = (struct allowance){second};
	if (allowance->spent >= NEW_NAMES_A_SECOND)
		return 0;
	ADD(allowance->spent, 1);
	return bpf_map_update_elem(MAP(dns_names), &key, &name, MAP_REPLACE) ? 0 : key;
}

LENS_FUNC int begin_lookup(u64 name, u64 hints, u64 stack)
{
	u64 thread = bpf_get_current_pid_tgid();
	struct lens_state *lens = lens_state();
	struct lookup lookup = {.name = name, .stack = stack};
	u32 flags;

	bpf_probe_read_user(&flags, sizeof(flags), (void *)hints); /* a failed read zeroes */
	if (!lens || !name || flags & AI_NUMERICHOST || !lens_origin(lens, &lookup.origin)) {
		bpf_map_delete_elem(MAP(dns_lookups), &thread);
		return 0;
	}
	lookup.start = bpf_ktime_get_boot_ns();
	LENS_KEEP(lens, dns_lookups, &thread, &lookup);
	return 0;
}

LENS_FUNC int record_lookup(u64 thread, u64 name, int error, int timed)
{
	struct lookup *lookup = bpf_map_lookup_elem(MAP(dns_lookups), &thread);
	struct lens_state *lens = lens_state();
	struct lens_event event;

	if (!lookup || !lens)
		return 0;
	lens_begin(&event, EVENT_LOOKUP, &lookup->origin, lookup->start);
	if (!timed)
		event.end = event.start;
	event.key.series.error = error;
	LENS_DETAIL(&event, struct dns_question)->name = name;
	lens_record(lens, &event);
	return 0;
}

LENS_UPROBE(lookup_begins)
{
	const char *name = (void *)FUNCTION_ARG(0);
	const struct addrinfo *hints = (void *)FUNCTION_ARG(2);

	return begin_lookup((u64)name, (u64)hints, CALLER_STACK);
}

/* The name is read now: at the call, its page may not have been touched yet, and a probe cannot fault it in. */
LENS_INLINE int end_lookup(u64 stack, int error, int timed)
{
	u64 thread = bpf_get_current_pid_tgid();
	struct lookup *lookup = bpf_map_lookup_elem(MAP(dns_lookups), &thread);

	if (!lookup || lookup->stack != stack)
		return 0;
	if (!is_address(lookup->name))
		record_lookup(thread, keep_name(lookup->name), error, timed);
	bpf_map_delete_elem(MAP(dns_lookups), &thread);
	return 0;
}

LENS_UPROBE(lookup_returned)
{
	return end_lookup(CALLER_STACK, FUNCTION_RESULT, true);
}

/* Counts a lookup that goes out of sight, untimed. At the function's entry, it runs after lookup_begins. */
LENS_UPROBE(lookup_departed)
{
	return end_lookup(CALLER_STACK, 0, false);
}

/* musl is also the dynamic linker, so the kernel maps it at exec, and no mmap() reveals it. */
LENS_HOOK(sched_process_exec, struct task_struct *task, int old_pid, struct linux_binprm *binary)
{
	struct lens_state *lens = lens_state();

	return lens ? lens_tell_mapping(lens, MUSL_LOADER) : 0;
}
