/* Notes when each cgroup was made and removed, which is when a batch job began and ended. The agent looks the times
 * up in a map, so a full ring buffer cannot lose a job's end. */
#pragma once
#include "owner.h"

struct lens_cgroup_life {
	u64 made, removed; /* 0 if that was not seen */
	u32 has_task;      /* whether slurmstepd has started a program in it */
	u32 task_uid;      /* the real user of the first such program */
};

LENS_MAP(cgroup_lives, MAP_LRU_HASH, u64, struct lens_cgroup_life, 2048);

LENS_HOOK(cgroup_mkdir, struct cgroup *cgroup, const char *path)
{
	struct lens_cgroup_life life = {.made = bpf_ktime_get_boot_ns()};
	u64 id = lens_cgroup_id(args->cgroup);

	bpf_map_update_elem(MAP(cgroup_lives), &id, &life, MAP_REPLACE);
	return 0;
}

LENS_HOOK(cgroup_rmdir, struct cgroup *cgroup, const char *path)
{
	u64 id = lens_cgroup_id(args->cgroup);
	struct lens_cgroup_life *known = bpf_map_lookup_elem(MAP(cgroup_lives), &id);
	struct lens_cgroup_life life = {};

	if (known)
		life = *known;
	life.removed = bpf_ktime_get_boot_ns();
	bpf_map_update_elem(MAP(cgroup_lives), &id, &life, MAP_REPLACE);
	return 0;
}

/* Called at each exec. Cgroup v2 does not name a job's owner, and the job's processes may later change their user, so
 * this notes whom Slurm itself started each task as. */
LENS_INLINE void lens_note_task(void)
{
	struct task_struct *task = CURRENT, *parent;
	struct css_set *cgroups = KREAD(task, cgroups);
	u64 id = lens_cgroup_id(KREAD(cgroups, dfl_cgrp));
	struct lens_cgroup_life *life = bpf_map_lookup_elem(MAP(cgroup_lives), &id);
	u64 name[2] = {};

	if (!life || !life->made || life->has_task)
		return;
	parent = KREAD(task, real_parent);
	parent = KREAD(parent, group_leader);
	bpf_probe_read_kernel_str(name, sizeof(name), parent->comm);
	/* The name is "slurmstepd". A parent in the same cgroup is a task that runs a plugin's helper. */
	if (name[0] != 0x6574736d72756c73 || name[1] != 0x6470 || KREAD(parent, cgroups) == cgroups)
		return;
	life->task_uid = (u32)bpf_get_current_uid_gid();
	life->has_task = true;
}
