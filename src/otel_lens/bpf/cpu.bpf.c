/* Run-queue wait and CPU time. The scheduler keeps both for each thread, so wake-ups need no hook: as a thread
 * leaves its CPU, what its clocks have gained is the wait before this turn, and the turn. */
#define LENS_PROBE 7
#include "lens.h"
#include "cpu_task.h"
#include "syscall.h"

#define MAP_PERCPU_ARRAY 6
#define MS 1000000ULL
/* Samples are taken where a clock passes a multiple of a power of two, so their chance grows with time. */
#define PASSES(before, after, bits) (((before) ^ (after)) >> (bits))
#define TURN_BITS 19 /* who runs: every 0.5 ms of a CPU's time */
#define WAIT_BITS 23 /* why it waits: every 8 ms of a thread's wait */
#define TURNS 16
#define THREAD_SAMPLES 4
#define URGENT_WAIT_NS (50 * MS)
#define URGENT_RUN_NS (200 * MS)
#define BRIEF_TURN_NS 50000
#define SPAN_NS MS
#define EXAMPLES 2

enum cpu_signal { SIGNAL_WAIT = LENS_SIGNAL(0) };
enum cpu_reason { REASON_HOLDER, REASON_OWN_JOB, REASON_KERNEL, REASON_QUOTA, REASON_SYSCALL };

struct cpu_wait { u64 throttled; };
struct cpu_name { char text[16]; };

LENS_EXPORT(enum, cpu_signal);
LENS_EXPORT(enum, cpu_reason);
LENS_EXPORT(struct, cpu_wait);
LENS_EXPORT(struct, cpu_name);

/* The agent begins a new round to take the last one's sums: each tick if they are `urgent`, else seldom. */
struct cpu_control {
	u64 attached;
	u32 round, urgent;
};

struct thread {
	struct clocks clocks;
	struct lens_origin origin; /* as it last left a CPU, and so during the wait that followed */
	u64 unexplained_ns, throttled_ns;
	u32 pid, round;
};

struct usage_key { u64 owner, round; };

struct usage {
	struct clocks sums;
	u64 longest_ns;
	u32 buckets[LENS_BUCKETS];
	u32 examples, threads;		     /* those with a sampled wait */
	u64 thread_pointers[THREAD_SAMPLES]; /* of some of them, but not the main one */
};

struct cause_key {
	u64 owner;
	u64 id; /* the holder's owner, if it is watched; the quota's cgroup */
	u32 round, reason;
	u64 number; /* the holder's pid; the quota in thousandths of a CPU; the system call */
};

struct cause {
	u64 ns;
	struct cpu_name name;
};

struct turn {
	u64 end, owner, job, kernel;
	u64 pid; /* 0 for idle */
	struct cpu_name name;
};

struct history {
	u64 switched, next;
	struct turn turns[TURNS];
};

LENS_MAP(cpu_control, MAP_ARRAY, u32, struct cpu_control, 1);
LENS_MAP(cpu_history, MAP_PERCPU_ARRAY, u32, struct history, 1); /* interrupts are off in a switch */
LENS_MAP(cpu_threads, MAP_HASH, u64, struct thread, 32768);	 /* by task */
LENS_MAP(cpu_usage, MAP_HASH, struct usage_key, struct usage, 8192);
LENS_MAP(cpu_causes, MAP_HASH, struct cause_key, struct cause, 8192);

#define ONLY(map) bpf_map_lookup_elem(MAP(map), &(u32){0})

LENS_INLINE void *find_or_add(struct lens_state *lens, void *map, void *key)
{
	void *found = bpf_map_lookup_elem(map, key);

	if (found)
		return found;
	if (bpf_map_update_elem(map, key, lens->zeros, MAP_IF_NEW) && !bpf_map_lookup_elem(map, key))
		lens_drop(lens, DROP_PENDING_FULL);
	return bpf_map_lookup_elem(map, key);
}

LENS_INLINE struct thread *current_thread(void)
{
	return bpf_map_lookup_elem(MAP(cpu_threads), &(u64){bpf_get_current_task()});
}

/* Notes who ran on this CPU until now, watched or not. */
LENS_FUNC int note_turn(u64 owner)
{
	struct task_struct *task = CURRENT, *leader = KREAD(task, group_leader);
	struct history *history = ONLY(cpu_history);
	struct lens_state *lens = lens_state();
	struct turn *turn;

	if (!history || !lens)
		return 0;
	turn = &history->turns[history->next++ % TURNS];
	*turn = (struct turn){history->switched, owner};
	if (!bpf_get_current_pid_tgid())
		return 0;
	turn->job = current_job();
	turn->kernel = KREAD(task, flags) & PF_KTHREAD;
	turn->pid = lens_pid(lens);
	bpf_probe_read_kernel(&turn->name, sizeof(turn->name), &leader->comm);
	return 0;
}

/* Which noted turn covers an instant picked at random from a wait, as far back as the notes go. */
LENS_FUNC u64 pick_turn(u64 start, u64 end)
{
	struct history *history = ONLY(cpu_history);
	u64 oldest, instant, later = 0;

	if (!history)
		return 0;
	oldest = history->turns[history->next % TURNS].end;
	start = start > oldest ? start : oldest;
	instant = start + (end * 0x9e3779b97f4a7c15ULL >> 32) % (end - start + 1);
	for (int i = 0; i < TURNS; i++)
		later += (instant - history->turns[i].end) >> 63;
	return history->next - (later ?: 1);
}

LENS_INLINE void blame(struct lens_state *lens, struct cause_key *key, u64 ns, struct cpu_name *name)
{
	struct cause *cause = find_or_add(lens, MAP(cpu_causes), key);

	if (!cause)
		return;
	ADD(cause->ns, ns);
	if (name)
		cause->name = *name;
}

/* Blames a quota for as much of the thread's unexplained wait as it can have caused, and returns the rest. */
LENS_FUNC u64 blame_quota(u32 round)
{
	struct thread *thread = current_thread();
	struct lens_state *lens = lens_state();
	struct quota quota;
	u64 rest, ns;

	if (!thread || !lens)
		return 0;
	read_quota(&quota);
	rest = thread->unexplained_ns;
	ns = quota.throttled_ns - thread->throttled_ns;
	ns = ns < rest ? ns : rest;
	thread->throttled_ns = quota.throttled_ns;
	thread->unexplained_ns = 0;
	if (!ns || !quota.cgroup)
		return rest;
	lens_note_path((u64)quota.cgroup);
	blame(lens,
	      &(struct cause_key){thread->origin.owner, lens_cgroup_id(quota.cgroup), round, REASON_QUOTA, quota.millicpus},
	      ns, NULL);
	return rest - ns;
}

LENS_FUNC int record_span(u64 start, u64 end, u64 turn, u64 throttled)
{
	struct history *history = ONLY(cpu_history);
	struct thread *thread = current_thread();
	struct lens_state *lens = lens_state();
	struct lens_event event;

	if (!history || !thread || !lens)
		return 0;
	lens_begin(&event, SIGNAL_WAIT, &thread->origin, start);
	event.end = end;
	LENS_DETAIL(&event, struct cpu_wait)->throttled = throttled;
	if (!throttled)
		*LENS_NOTE(&event, struct cpu_name) = history->turns[turn % TURNS].name;
	lens_add_to_span(lens, &event);
	return 0;
}

/* Takes one wait as a sample of all that the thread has waited since the last. */
LENS_FUNC int explain(u64 start, u64 end, u32 round, u32 as_span)
{
	u64 picked = pick_turn(start, end), unexplained, held;
	struct history *history = ONLY(cpu_history);
	struct thread *thread = current_thread();
	struct lens_state *lens = lens_state();
	struct turn *turn;

	if (!history || !thread || !lens)
		return 0;
	unexplained = thread->unexplained_ns;
	held = blame_quota(round);
	turn = &history->turns[picked % TURNS];
	if (held && turn->pid) {
		struct cause_key key = {thread->origin.owner, turn->owner, round, REASON_HOLDER, turn->pid};

		if (turn->kernel)
			key.reason = REASON_KERNEL;
		else if (turn->owner && turn->job == current_job())
			key.reason = REASON_OWN_JOB;
		blame(lens, &key, held, &turn->name);
	}
	return as_span ? record_span(start, end, picked, 2 * held < unexplained) : 0;
}

LENS_FUNC int blame_syscall(u64 owner, u32 round, u64 ns)
{
	s32 number = lens_syscall_number(lens_user_registers());
	struct lens_state *lens = lens_state();

	if (lens && number >= 0)
		blame(lens, &(struct cause_key){owner, 0, round, REASON_SYSCALL, number}, ns, NULL);
	return 0;
}

/* Gives the current thread an entry with its present owner, or takes it away if the thread is not watched. */
LENS_FUNC int follow(u32 pid)
{
	struct cpu_control *control = ONLY(cpu_control);
	struct thread *thread = current_thread();
	struct lens_state *lens = lens_state();
	struct task_struct *task = CURRENT;
	struct lens_origin origin;
	struct quota quota;
	u64 key = (u64)task;

	if (!control || !lens)
		return 0;
	if (thread) /* the agent will soon forget its last owner */
		control->urgent = true;
	if (!lens_owner(lens, pid, &origin)) {
		bpf_map_delete_elem(MAP(cpu_threads), &key);
		return 0;
	}
	if (!thread) {
		struct lens_process *process = bpf_map_lookup_elem(MAP(processes), &pid);
		bool from_birth = (process && process->role == ROLE_WATCHED) ||
				  KREAD((struct task_struct___cpu *)task, sched_info.pcount) <= 1;

		if (!(thread = find_or_add(lens, MAP(cpu_threads), &key)))
			return 0;
		if (!from_birth || KREAD(task, start_boottime) < control->attached)
			read_clocks(&thread->clocks);
	}
	read_quota(&quota);
	thread->throttled_ns = quota.throttled_ns;
	thread->origin = origin;
	thread->pid = pid;
	return 0;
}

/* The current thread's entry, if it is watched. */
LENS_INLINE struct thread *watched_thread(struct lens_state *lens)
{
	struct thread *thread = current_thread();
	u32 pid = thread ? thread->pid : lens_pid(lens);
	struct lens_process *process = bpf_map_lookup_elem(MAP(processes), &pid);
	struct task_struct *task;

	if (thread && (!process || (process->owner && process->owner == thread->origin.owner)))
		return thread;
	if (!thread && (process ? process->outside || process->role > ROLE_WATCHED : lens->scope < SCOPE_CGROUPS))
		return NULL;
	task = CURRENT;
	if (KREAD(task, flags) & PF_KTHREAD)
		return NULL;
	follow(pid);
	return current_thread();
}

LENS_INLINE void add_wait(struct lens_state *lens, struct cpu_control *control, struct thread *thread,
			  struct usage *usage, u32 round, u64 waited, u64 end)
{
	u64 ns = waited - thread->clocks.waited, bucket = ns <= 5000 ? (ns > 1000) + (ns > 2000) : lens_bucket(ns);
	bool sampled = PASSES(thread->clocks.waited, waited, WAIT_BITS);
	bool as_span = ns >= SPAN_NS && thread->origin.parent.span_id;

	OPAQUE(bucket);
	if (bucket < LENS_BUCKETS)
		ADD(usage->buckets[bucket], 1);
	ADD(usage->sums.waited, ns);
	if (ns > usage->longest_ns)
		usage->longest_ns = ns;
	thread->unexplained_ns += ns;
	if (!sampled && !as_span)
		return;

	if (thread->round != round) {
		struct task_struct *task = CURRENT;

		thread->round = round;
		ADD(usage->threads, 1);
		if (task != KREAD(task, group_leader))
			usage->thread_pointers[usage->threads % THREAD_SAMPLES] = THREAD_POINTER(task);
	}
	if (usage->sums.waited >= URGENT_WAIT_NS)
		control->urgent = true;
	/* Outside an application's span, a few examples from a process that waits much are enough. */
	if (!as_span && ns >= SPAN_NS && usage->sums.waited >= URGENT_WAIT_NS && usage->examples < EXAMPLES &&
	    (thread->origin.traced || lens->level == LEVEL_ALL || ns > lens->slow_ns[LENS_PROBE])) {
		ADD(usage->examples, 1);
		as_span = true;
	}
	explain(end - ns, end, round, as_span);
}

LENS_FUNC int note_parent(void)
{
	struct thread *thread = current_thread();
	struct lens_process *process;

	if (!thread || !(process = bpf_map_lookup_elem(MAP(processes), &thread->pid)))
		return 0;
	thread->origin.parent = (struct lens_parent){};
	thread->origin.traced = process->traced;
	lens_read_parent(thread->pid, &thread->origin);
	return 0;
}

LENS_INLINE void account(struct lens_state *lens, struct thread *thread, u64 began, bool preempted)
{
	struct cpu_control *control = ONLY(cpu_control);
	struct clocks now, *last = &thread->clocks;
	u32 state = read_clocks(&now), round;
	struct usage *usage;

	if (!control)
		return;
	round = *(volatile u32 *)&control->round;
	usage = find_or_add(lens, MAP(cpu_usage), &(struct usage_key){thread->origin.owner, round});
	if (usage) {
		ADD(usage->sums.ran, now.ran - last->ran);
		if (now.waited > last->waited)
			add_wait(lens, control, thread, usage, round, now.waited, began);
		if (now.user + now.system != last->user + last->system) {
			ADD(usage->sums.user, now.user - last->user);
			ADD(usage->sums.system, now.system - last->system);
			if (usage->sums.ran >= URGENT_RUN_NS)
				control->urgent = true;
		}
		/* The call that a thread is stopped in stands for its turn. One that it sleeps in does not, unless
		 * the turn had room for little else. */
		if (now.system != last->system && (preempted || !state || now.ran - last->ran < BRIEF_TURN_NS))
			blame_syscall(thread->origin.owner, round, now.system - last->system);
	}
	*last = now;
	if (state == TASK_DEAD) {
		u64 ids = bpf_get_current_pid_tgid();

		if (ids >> 32 == (u32)ids)
			control->urgent = true;
		bpf_map_delete_elem(MAP(cpu_threads), &(u64){bpf_get_current_task()});
	} else if (lens->publishing && lens->level >= LEVEL_TRACED) {
		note_parent();
	}
}

LENS_HOOK(sched_switch, 3)
{
	struct history *history = ONLY(cpu_history);
	struct lens_state *lens = lens_state();
	u64 now = bpf_ktime_get_boot_ns(), began;
	struct thread *thread = NULL;
	u64 owner = 0;

	if (!history || !lens)
		return 0;
	began = history->switched ?: now;
	history->switched = now;
	if (bpf_get_current_pid_tgid() && (thread = watched_thread(lens))) {
		owner = thread->origin.owner;
		account(lens, thread, began, ctx[0]);
	}
	return PASSES(began, now, TURN_BITS) ? note_turn(owner) : 0;
}

/* A short process may first leave its CPU as it dies, when its executable and environment are gone. */
LENS_HOOK(sched_process_exec, 3)
{
	struct lens_state *lens = lens_state();
	struct lens_origin origin;

	if (lens)
		lens_owner(lens, lens_pid(lens), &origin);
	return 0;
}
