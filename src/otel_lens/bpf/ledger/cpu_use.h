/* Run-queue wait and CPU time. A turn is one stretch of a thread running on a CPU.
 *
 * The scheduler keeps both times for each thread, so wake-ups need no hook. When a thread leaves its CPU, what its
 * two clocks have gained is the wait before this turn, and the turn itself. */
#include "cpu/causes.h"
#include "switch.h"

#define PF_EXITING 0x4
#define MS 1000000ULL
/* Whether a clock has passed a multiple of 2^bits. Sampling then makes the chance of a sample grow with time. */
#define PASSES(before, after, bits) (((before) ^ (after)) >> (bits))
#define TURN_BITS 19 /* who runs: every 0.5 ms of a CPU's time */
#define WAIT_BITS 23 /* why it waits: every 8 ms of a thread's wait */
#define URGENT_WAIT_NS (50 * MS)
#define URGENT_RUN_NS (200 * MS)
#define BRIEF_TURN_NS 50000
#define SPAN_NS MS
#define EXAMPLES 2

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
		                  KREAD((struct task_struct___sched *)task, sched_info.pcount) <= 1;

		if (!(thread = find_or_add(lens, MAP(cpu_threads), &key)))
			return 0;
		if (!from_birth || KREAD(task, start_boottime) < control->attached)
			read_clocks(&thread->clocks);
	}
	read_quota(&quota);
	thread->throttled_ns = quota.throttled_ns;
	thread->origin = origin;
	thread->process_traced = origin.traced;
	thread->pid = pid;
	return 0;
}

/* Returns the current thread's entry, or NULL if it is not watched. */
LENS_INLINE struct thread *watched_thread(struct lens_state *lens)
{
	u32 owner_changes = lens->owner_changes, pid;
	struct thread *thread = current_thread();
	struct lens_process *process;

	if (thread && thread->owner_changes == owner_changes)
		return thread;
	if (CURRENT_FIELD(flags) & PF_KTHREAD)
		return NULL;
	pid = thread ? thread->pid : lens_pid(lens);
	process = bpf_map_lookup_elem(MAP(processes), &pid);
	if (thread && (!process || (process->owner && process->owner == thread->origin.owner))) {
		thread->owner_changes = owner_changes;
		return thread;
	}
	if (!thread && (process ? process->outside || process->role > ROLE_WATCHED : lens->scope < SCOPE_CGROUPS))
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
	struct task_struct *task = CURRENT;
	u64 turn, throttled;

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
		thread->round = round;
		ADD(usage->threads, 1);
	}
	if (task == KREAD(task, group_leader))
		bpf_probe_read_kernel(&usage->name, sizeof(usage->name), &task->comm);
	else
		usage->thread_pointers[usage->samples++ % THREAD_SAMPLES] = THREAD_POINTER;
	if (usage->sums.waited >= URGENT_WAIT_NS)
		control->urgent = true;
	/* Outside an application's span, a few examples from a process that waits much are enough. */
	if (!as_span && ns >= SPAN_NS && usage->sums.waited >= URGENT_WAIT_NS && usage->examples < EXAMPLES &&
	    (thread->origin.traced || lens->level == LEVEL_ALL || ns > lens->slow_ns[LENS_PROBE])) {
		ADD(usage->examples, 1);
		as_span = true;
	}
	turn = pick_turn(end - ns, end);
	throttled = explain(turn, round);
	if (as_span)
		record_span(end - ns, end, turn, throttled);
}

LENS_INLINE void note_parent(struct thread *thread)
{
	struct switched_span *span = switched_span(thread->pid);

	if (!span)
		return;
	thread->origin.parent = span->parent;
	thread->origin.traced = span->found ? span->parent.span_id != 0 : thread->process_traced;
}

LENS_INLINE void account(struct lens_state *lens, struct thread *thread, u64 began, bool preempted)
{
	struct cpu_control *control = ONLY(cpu_control);
	struct clocks now, *last = &thread->clocks;
	u32 state = current_state(), round;
	struct usage *usage;

	if (!control)
		return;
	read_clocks(&now);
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
		/* Blame the turn's system time on the call in which the thread was preempted. A call in which it
		 * went to sleep says little about the turn, unless the turn was too brief for much else. */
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
		note_parent(thread);
	}
}

LENS_HOOK(sched_switch, bool preempted, struct task_struct *previous, struct task_struct *next)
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
		account(lens, thread, began, args->preempted);
	}
	return PASSES(began, now, TURN_BITS) ? note_turn(owner) : 0;
}

/* A process that joins a watched cgroup may not leave its CPU again until it dies, so its clocks are noted now. The
 * entry has no owner yet: at the next switch follow() gives it one, or removes it. */
LENS_HOOK(cgroup_attach_task, struct cgroup *cgroup, const char *path, struct task_struct *task, bool whole_process)
{
	struct task_struct___sched *moved = (void *)args->task;
	struct task_struct *task = args->task;
	struct lens_state *lens = lens_state();
	struct thread thread = {};

	if (!lens || lens->scope != SCOPE_CGROUPS || KREAD(task, flags) & (PF_KTHREAD | PF_EXITING))
		return 0;
	thread.pid = lens_pid_of(lens, task);
	thread.owner_changes = lens->owner_changes - 1;
	thread.clocks = (struct clocks){KREAD(moved, sched_info.run_delay), KREAD(moved, se.sum_exec_runtime),
	                                KREAD(moved, utime), KREAD(moved, stime)};
	if (bpf_map_lookup_elem(MAP(processes), &thread.pid))
		bpf_map_update_elem(MAP(cpu_threads), &(u64){(u64)task}, &thread, MAP_IF_NEW);
	return 0;
}

/* Gives a process its owner at exec. A short one may not leave its CPU until it dies, when its executable and
 * environment are gone. */
LENS_HOOK(sched_process_exec, struct task_struct *task, int old_pid, struct linux_binprm *binary)
{
	struct lens_state *lens = lens_state();
	struct lens_origin origin;

	if (lens)
		lens_owner(lens, lens_pid(lens), &origin);
	return 0;
}
