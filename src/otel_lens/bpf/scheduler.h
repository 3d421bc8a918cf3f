/* Reads what the scheduler knows of the current task: its state, its clocks, its CPU quota and its session. */
#pragma once
#include "task.h"

#define TASK_DEAD 0x80
#define NO_QUOTA (~0ULL)
#define QUOTA_DEPTH 12

KERNEL_TYPES_BEGIN
struct task_group {
	struct cgroup_subsys_state css;
	struct task_group *parent;
	struct {
		u64 period, quota, throttled_time;
	} cfs_bandwidth;
};
struct signal_struct___sched {
	struct pid *pids[4];
};
struct task_struct___sched {
	struct {
		u64 sum_exec_runtime;
	} se;
	struct task_group *sched_task_group;
	struct {
		u64 run_delay;
	} sched_info;
	u64 utime, stime;
	unsigned long nvcsw, nivcsw, min_flt, maj_flt, jobctl;
	unsigned int __state;
};
/* Until 2f064a59a11f ("sched: Change task_struct::state"). */
struct task_struct___long_state {
	long state;
};
KERNEL_TYPES_END
#define SCHEDULED(field) CURRENT_AS(task_struct___sched, field)

/* Nanoseconds since the thread began. The first two are exact; the others grow by timer ticks. */
struct clocks {
	u64 waited, ran, user, system;
};

LENS_INLINE void read_clocks(struct clocks *clocks)
{
	*clocks = (struct clocks){0, SCHEDULED(se.sum_exec_runtime), SCHEDULED(utime), SCHEDULED(stime)};
	if (KERNEL_HAS((struct task_struct___sched *)0, sched_info.run_delay))
		clocks->waited = SCHEDULED(sched_info.run_delay);
}

LENS_INLINE u32 current_state(void)
{
	if (KERNEL_HAS((struct task_struct___sched *)0, __state))
		return SCHEDULED(__state);
	return KREAD((struct task_struct___long_state *)CURRENT, state);
}

struct quota {
	struct cgroup *cgroup;
	u64 millicpus;
	u64 throttled_ns; /* of all the quotas above the task, on all CPUs */
};

/* Finds, among the quotas above the current task, the one that has throttled for longest. */
LENS_INLINE void read_quota(struct quota *quota)
{
	struct task_struct___sched *task = (void *)CURRENT;
	struct task_group *group, *worst = NULL;
	u64 most = 0;

	*quota = (struct quota){};
	if (!KERNEL_HAS(worst, cfs_bandwidth.quota))
		return;
	group = KREAD(task, sched_task_group);
	NO_UNROLL
	for (int depth = 0; depth < QUOTA_DEPTH; depth++) {
		struct task_group *parent = KREAD(group, parent);
		u64 throttled_ns;

		if (!parent) /* the root has no quota */
			break;
		throttled_ns = KREAD(group, cfs_bandwidth.throttled_time);
		quota->throttled_ns += throttled_ns;
		if (throttled_ns > most && KREAD(group, cfs_bandwidth.quota) != NO_QUOTA) {
			most = throttled_ns;
			worst = group;
		}
		group = parent;
	}
	if (worst) {
		quota->cgroup = KREAD(worst, css.cgroup);
		quota->millicpus = 1000 * KREAD(worst, cfs_bandwidth.quota) / KREAD(worst, cfs_bandwidth.period);
	}
}

/* Returns a number that is the same for the processes of one session in the same cgroups, such as a build's. */
LENS_INLINE u64 current_job(void)
{
	struct task_struct *task = CURRENT;
	struct signal_struct___sched *signal = (void *)KREAD(task, signal);

	return (u64)KREAD(signal, pids[3]) * 31 + (u64)KREAD(task, cgroups);
}
