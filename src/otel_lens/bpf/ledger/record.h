/* The ledger's record of each watched thread, and its settings. A turn is one stretch of a thread on a CPU, and a
 * wait is the time between two turns. */
#pragma once
#include "ledger/published.h"
#include "lens.h"
#include "scheduler.h"

#define PF_EXITING 0x4
enum { TASK_INTERRUPTIBLE = 1, TASK_UNINTERRUPTIBLE = 2, TASK_STOPPED_OR_TRACED = 4 | 8, TASK_WAKING = 0x200 };
/* Whether a clock has passed a multiple of 2^bits. Sampling then makes the chance of a sample grow with time. */
#define PASSES(before, after, bits) (((before) ^ (after)) >> (bits))
#define ONLY(map) bpf_map_lookup_elem(MAP(map), &(u32){0})

enum ledger_part {
	PART_OTHER,
	PART_RUNQUEUE,
	PART_DISK,
	PART_NETWORK,
	PART_LOCK,
	PART_SLEEP,
	PART_MEMORY,
	PART_GPU_COPY,
	PART_GPU_SYNC,
	PART_GPU_BLOCKED, /* asleep inside a call that is charged to one of the two above when it returns */
};
#define PARTS (PART_GPU_BLOCKED + 1)

struct ledger_cause {
	u64 culprit[2]; /* with a port, a peer's IPv6 address; else text, or zeros */
	u32 port;
	u32 part;
};

/* A thread's latest wait. It is settled when the thread is next seen on a CPU, and until then `until` is 0. */
struct ledger_wait {
	u64 since, until;
	u64 blocked_ns, queued_ns;
	struct ledger_cause cause;
};

#define NO_ACCOUNT_YET (-1ULL)
#define QUICK_BUCKETS 12 /* up to 5 ms */

/* CPU time and run-queue waits that are not yet in the process's sums. */
struct unsummed {
	struct clocks summed; /* the thread's clocks as far as those sums go */
	u64 summed_at;
	u64 longest_ns;
	u16 buckets[QUICK_BUCKETS];
};

/* The sleeps of the page fault that a thread may be in. */
struct fault {
	u64 counted; /* its major faults so far */
	u64 minor;   /* its minor faults then, which tell that fault from the next */
	u64 slept_ns, woke;
};

struct ledger_thread {
	u32 switches;      /* the kernel's count, when it last left a CPU */
	u32 owner_changes; /* as they were when its owner was last checked */
	u32 pid, round;
	u32 process_traced;
	u8 others;   /* it has a record of another publisher than ours */
	u8 main;     /* it is its process's first, and `follow_mains` is set */
	u8 foreign;  /* `origin.parent` is from another publisher than ours */
	u8 in_fault; /* `wait` may be a page fault's */
	struct clocks clocks;
	struct lens_origin origin; /* as it last left a CPU, and so during `wait` */
	struct ledger_wait wait;
	struct unsummed cpu;
	u64 unexplained_ns, throttled_ns;
	struct fault fault;
	u64 gpu_since, gpu_waited;    /* as its CUDA call began */
	u64 gpu_account;              /* its innermost span at its first wait in that call */
	struct lens_parent seen_span; /* another publisher's, when the thread was last seen */
	u64 seen_ran;                 /* its CPU clock then */
	u64 record;                   /* the address of our publisher's record, once found */
	struct published_spans spans; /* during `wait` */
};

/* Each reader turns on its own share of the hook's work. */
struct ledger_control {
	u64 attached;
	u64 threshold_ns;           /* of the time budget */
	u32 cpu_event, fault_event; /* the kinds of event for run-queue waits and major faults, or 0 */
	u32 budget_probe;           /* the number of the probe that reads spans' sums, or 0 */
	u32 follow_mains;           /* whether each process's main thread is summed too */
	/* The agent starts a new round in order to take the last round's CPU sums. It does so at the next tick if
	 * `urgent` is set, and otherwise only every few seconds. */
	u32 round, urgent;
	u32 saw_foreign, unused;
	struct ledger_thread blank; /* the value of new entries, which are too big for the stack */
};

struct ledger_cpu {
	u64 switched, task; /* when the hook last ran here, and who came on */
	u64 unsampled_ns;   /* since the time budget's own hook last looked at a thread here */
	/* The wait that is being charged, and its thread's owner. A LENS_FUNC cannot take a pointer to them. */
	struct ledger_wait wait;
	u64 owner;
};

LENS_MAP(ledger_control, MAP_ARRAY, u32, struct ledger_control, 1);
LENS_MAP(ledger_cpus, MAP_PERCPU_ARRAY, u32, struct ledger_cpu, 1); /* interrupts are off in a switch */
/* By task. In task storage, the agent could not list the waits that are still going on. */
LENS_GROWING_HASH(ledger_threads, u64, struct ledger_thread, 32768);

LENS_INLINE struct ledger_thread *current_thread(void)
{
	return bpf_map_lookup_elem(MAP(ledger_threads), &(u64){bpf_get_current_task()});
}

/* Gives a task a record before its next switch, at which the hook gives it an owner or removes it. Returns NULL if it
 * has one already. */
LENS_INLINE struct ledger_thread *add_early_record(struct lens_state *lens, struct ledger_control *control,
                                                   struct task_struct *task, u32 pid)
{
	struct task_struct___sched *scheduled = (void *)task;
	struct ledger_thread *thread;
	u64 key = (u64)task;

	if (bpf_map_update_elem(MAP(ledger_threads), &key, &control->blank, MAP_IF_NEW) ||
	    !(thread = bpf_map_lookup_elem(MAP(ledger_threads), &key)))
		return NULL;
	if (KERNEL_HAS(scheduled, sched_info.run_delay))
		thread->clocks.waited = KREAD(scheduled, sched_info.run_delay);
	thread->clocks.ran = KREAD(scheduled, se.sum_exec_runtime);
	thread->clocks.user = KREAD(scheduled, utime);
	thread->clocks.system = KREAD(scheduled, stime);
	thread->cpu.summed = thread->clocks;
	thread->fault.counted = KREAD(scheduled, maj_flt);
	thread->switches = KREAD(scheduled, nvcsw) + KREAD(scheduled, nivcsw);
	thread->owner_changes = lens->owner_changes - 1;
	thread->pid = pid;
	return thread;
}

/* Sets a flag that all CPUs read, without taking its cache line from them if it is set already. */
#define RAISE(flag) (*(volatile typeof(flag) *)&(flag) ? 0 : ((flag) = true))
