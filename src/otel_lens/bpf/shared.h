/* The records and maps that all probes share with the agent. Python takes their layout from the compiled
 * objects, so this is their only definition. No struct has padding: keys are compared byte by byte. */
#pragma once
#include "loader.h"

#define LENS_PROBES 32
#define LENS_SHARES 256
#define LENS_HIERARCHIES 16
#define LENS_FILES 16
#define LENS_COMMANDS 2
#define LENS_BUCKETS 26
#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL /* a product's top bits are a hash */

_Static_assert(LENS_PROBE < LENS_PROBES, "bpf/ has too many signals: raise LENS_PROBES, to 64 at most");

enum lens_level { LEVEL_OFF, LEVEL_VERDICTS, LEVEL_TRACED, LEVEL_ALL };

/* What is watched besides the processes that have ROLE_WATCHED. Nothing is until the probes are attached. */
enum lens_scope { SCOPE_NOTHING, SCOPE_PIDS, SCOPE_CGROUPS, SCOPE_HOST };

enum lens_role {
	ROLE_NONE,
	ROLE_WATCHED,  /* inherited */
	ROLE_AGENT,    /* never watched; inherited */
	ROLE_LAUNCHER, /* the agent, while it starts the command of `run` */
	ROLE_LAUNCHED, /* its child, watched from its exec */
};

enum lens_drop {
	DROP_PENDING_FULL,   /* an event's start could not be kept, so it is in no total */
	DROP_PROCESSES_FULL, /* a process could not be tracked */
	DROP_RING_FULL,	     /* a notice did not reach the agent */
	DROP_SERIES_FULL,    /* an event is in the overflow series, without owner or attributes */
	DROP_SPANS_FULL,     /* an event is in no span */
	DROP_SPAN_BUDGET,    /* the same, by the budget */
	DROP_CONTEXT_UNMAPPED, /* an event has no parent, as its thread's context points at nothing */
	DROP_NEVER_COMPLETED,  /* the kernel ran no hook as an event ended, so it is in no total */
};
#define DROP_REASONS 8
_Static_assert(DROP_NEVER_COMPLETED < DROP_REASONS, "raise DROP_REASONS");

/* A bit for each reason that leaves the totals exact. */
#define DROPS_KEEPING_TOTALS (1 << DROP_SPANS_FULL | 1 << DROP_SPAN_BUDGET | 1 << DROP_CONTEXT_UNMAPPED)

/* The environment variables that are read from each process, by their slots. The agent supplies their text. */
enum lens_variable_slot { VARIABLE_TRACEPARENT, VARIABLE_OTEL_SERVICE_NAME };
#define LENS_VARIABLES (VARIABLE_OTEL_SERVICE_NAME + 1)

/* An environment variable that we read: its name and `=`, and the bytes that those fill. */
struct lens_variable {
	u64 text[3], mask[3];
};

/* The agent maps this. Each tick it flips `epoch`, waits for running programs to end, and takes the old
 * epoch's entries, which nothing writes any more. */
struct lens_state {
	u32 epoch;
	u32 written[2];
	u32 scope;
	u32 level;
	u32 pid_namespace; /* the agent's, or 0 for the initial one */
	u32 allowance;	   /* spans for each share in this epoch */
	u16 publishing;	   /* whether any process is known to publish its spans */
	u16 enclosing;	   /* whether `enclosures` is in use */
	u32 announcing;	   /* whether `announced_threads` is */
	u32 owner_changes; /* while this stands still, every process has the owner that it had */
	u64 epoch_began;
	u64 slow_ns[LENS_PROBES];
	struct lens_variable variables[LENS_VARIABLES];
	u64 files[LENS_FILES];	       /* the first 8 bytes of the files whose mapping we want to hear of */
	u64 commands[LENS_COMMANDS];   /* and of the executables whose command line we want */
	u32 spent[2][LENS_SHARES];
	u64 drops[LENS_PROBES][DROP_REASONS];
	u8 zeros[320];
};

struct lens_parent {
	u64 trace_id[2];
	u64 span_id;
};

/* Who caused an event. Take it where the cause runs, and keep it until the event ends. */
struct lens_origin {
	u64 owner;
	struct lens_parent parent;
	u32 tid;
	u8 share;   /* a hash of the workload, for the span budget */
	u8 traced;  /* under a sampled span: `parent`, else the process's TRACEPARENT */
	u16 inside; /* the mark of the span of ours that encloses it, if any */
};

/* An owner is a process between execs and moves to another cgroup or, with this bit, a cgroup. */
#define LENS_CGROUP_BIT (1ULL << 63)
/* A cgroup's id has its hierarchy's number from this bit up, and its directory's inode number beneath. */
#define LENS_HIERARCHY_SHIFT 48

struct lens_process {
	u64 owner;     /* 0 until its first event */
	u64 last_task; /* the thread that exited last */
	u64 variables[LENS_VARIABLES];
	u16 share;
	u16 traced;
	u16 role;
	u16 outside; /* found to be in no watched cgroup */
};

/* The way from a thread pointer to a thread-local variable: `offset` from there or, given a slot, from the
 * block in that slot of the thread's vector. workload/dtv.py explains the rest. */
struct lens_tls {
	s64 offset, pointer_offset;
	u64 minimum, slot_offset;
};

/* Two tracing libraries in one process each have a variable. */
struct lens_publisher {
	struct lens_tls copies[2];
};

/* The operations that a thread is in, the outermost first. enclose.h explains. */
enum lens_layer { LAYER_CALL, LAYER_FILE, LAYERS };

struct lens_enclosure {
	u64 start, slow_ns;
	u32 outliers; /* so far: what is inside each has a mark of its own */
	u32 mark;     /* 0 between operations */
};

struct lens_enclosures {
	struct lens_enclosure layers[LAYERS];
};

struct lens_cgroup {
	u64 parent; /* 0 for a hierarchy's root */
	u64 uid;    /* of its directory's owner: whoever made it */
	char name[256];
};

struct lens_series {
	u64 owner;
	u32 epoch;
	u16 kind; /* of event, from LENS_EVENT */
	s16 error;
	u64 detail[3]; /* the probe's own struct */
};

struct lens_totals {
	u64 count, size, busy_ns, queue_ns, longest_ns;
	u32 buckets[LENS_BUCKETS];
};

struct lens_span_key {
	struct lens_series series;
	struct lens_origin origin;
	u32 slice;
	u32 mark;    /* if it may enclose others */
	u64 note[2]; /* the probe's own struct, for what tells spans apart but not totals */
};

struct lens_span {
	u64 start, end;
	u64 count, size, busy_ns, queue_ns, longest_ns;
};

/* Notices are rare. Each begins with a u32 that says which it is; a probe numbers its own with LENS_EVENT. */
enum lens_notice { NOTICE_ARRIVAL, NOTICE_DEPARTURE, NOTICE_MAPPING, NOTICE_COMMAND_LINE };

struct lens_arrival {
	u32 notice;
	u32 pid; /* 0 outside the agent's namespace */
	u64 owner;
	u64 started;
	u64 cgroups[LENS_HIERARCHIES]; /* up to the first 0 */
	u64 uid;		       /* the real one */
	u32 kernel_thread, in_watched_cgroup;
	char executable[128];
	char variables[LENS_VARIABLES][160];
};

struct lens_departure {
	u32 notice;
	u32 pid;
	u64 owner;
};

struct lens_mapping {
	u32 notice;
	u32 pid;
	u64 file; /* as in `files` */
};

/* Follows the arrival of one of `commands`. */
struct lens_command_line {
	u32 notice;
	u32 size;
	u64 owner;
	u8 text[8192];
};

#define LENS_RING_BYTES (1 << 19)

LENS_MAP(state, MAP_ARRAY, u32, struct lens_state, 1);
LENS_MAP(processes, MAP_HASH, u32, struct lens_process, 32768); /* by lens_pid() */
LENS_MAP(leaving, MAP_HASH, u64, u32, 8192);			/* from last_task to the pid */
LENS_MAP(publishers, MAP_HASH, u32, struct lens_publisher, 4096); /* by pid; the agent finds them */
LENS_MAP(announced_threads, MAP_HASH, u64, u64, 16384);		/* from a task to its variable */
LENS_MAP(enclosures, MAP_LRU_HASH, u32, struct lens_enclosures, 8192); /* by lens_tid() */
LENS_MAP(cgroups, MAP_LRU_HASH, u64, struct lens_cgroup, 2048);
LENS_MAP(watched_cgroups, MAP_HASH, u64, u8, 256);
LENS_MAP(totals, MAP_HASH, struct lens_series, struct lens_totals, 16384);
LENS_MAP(overflow, MAP_HASH, struct lens_series, struct lens_totals, 512);
LENS_MAP(spans, MAP_HASH, struct lens_span_key, struct lens_span, 16384);
LENS_RING(notices, LENS_RING_BYTES);

LENS_INLINE struct lens_state *lens_state(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(MAP(state), &zero);
}

LENS_INLINE void lens_drop(struct lens_state *lens, enum lens_drop reason)
{
	ADD(lens->drops[LENS_PROBE][reason], 1);
}

/* Keeps an event's start until its end, and counts it if there is no room. */
#define LENS_KEEP(lens, map, key, value) \
	(bpf_map_update_elem(MAP(map), key, value, MAP_REPLACE) ? lens_drop(lens, DROP_PENDING_FULL) : (void)0)

/* For a key that is seldom there: a deletion takes a lock even then, and a lookup does not. */
#define LENS_DISCARD(map, key) (bpf_map_lookup_elem(MAP(map), key) ? bpf_map_delete_elem(MAP(map), key) : 0)

enum { RING_QUIETLY = 1, RING_AND_WAKE = 2 };

/* Notices wait for the next tick unless the ring is filling up. */
LENS_INLINE u64 lens_ring_flags(void)
{
	return bpf_ringbuf_query(MAP(notices), 0) > LENS_RING_BYTES / 4 ? RING_AND_WAKE : RING_QUIETLY;
}
