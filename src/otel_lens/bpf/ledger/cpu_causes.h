/* The rare path of CPU use: samples of why a thread waited, and of where its system time went. */
#pragma once
#include "compat.h"
#include "ledger/cpu_tables.h"
#include "syscall.h"

/* Notes who ran on this CPU until now, watched or not. */
LENS_FUNC int note_turn(u64 owner, u64 now)
{
	struct task_struct *task = CURRENT, *leader = KREAD(task, group_leader);
	struct history *history = ONLY(cpu_history);
	struct lens_state *lens = lens_state();
	struct turn *turn;

	if (!history || !lens)
		return 0;
	turn = &history->turns[history->next++ % TURNS];
	*turn = (struct turn){now, owner};
	if (!bpf_get_current_pid_tgid())
		return 0;
	turn->job = current_job();
	turn->kernel = KREAD(task, flags) & PF_KTHREAD;
	turn->pid = lens_pid(lens);
	bpf_probe_read_kernel(&turn->name, sizeof(turn->name), &leader->comm);
	return 0;
}

/* Picks an instant of a wait at random, as far back as the history goes, and returns the turn that covers it. */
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
	struct ledger_thread *thread = current_thread();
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
	      &(struct cause_key){thread->origin.owner, lens_cgroup_id(quota.cgroup), round, REASON_QUOTA,
	                          quota.millicpus},
	      ns, NULL);
	return rest - ns;
}

LENS_FUNC int record_span(u64 start, u64 end, u64 turn, u64 throttled, u32 kind)
{
	struct history *history = ONLY(cpu_history);
	struct ledger_thread *thread = current_thread();
	struct lens_state *lens = lens_state();
	struct lens_event event;

	if (!history || !thread || !lens)
		return 0;
	lens_begin(&event, kind, &thread->origin, start);
	event.end = end;
	LENS_DETAIL(&event, struct cpu_wait)->throttled = throttled;
	if (!throttled)
		*LENS_NOTE(&event, struct cpu_name) = history->turns[turn % TURNS].name;
	lens_add_to_span(lens, &event);
	return 0;
}

/* Blames the picked turn for all that the thread has waited since its last sample, less what a quota caused.
 * Returns whether a quota caused most of it. */
LENS_FUNC u64 explain(u64 picked, u32 round)
{
	u64 unexplained, held;
	struct history *history = ONLY(cpu_history);
	struct ledger_thread *thread = current_thread();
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
	return 2 * held < unexplained;
}

LENS_FUNC int blame_syscall(u64 owner, u32 round, u64 ns)
{
	s32 number = lens_syscall_number(lens_user_registers());
	struct lens_state *lens = lens_state();

	if (lens && number >= 0 && !in_32_bit_call())
		blame(lens, &(struct cause_key){owner, 0, round, REASON_SYSCALL, number}, ns, NULL);
	return 0;
}
