/* Notes when each cgroup was made and removed, which is when a batch job began and ended. The agent looks the times
 * up in a map, so a full ring buffer cannot lose a job's end. */
#pragma once
#include "owner.h"

struct lens_cgroup_life {
	u64 made, removed; /* 0 if that was not seen */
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
	struct lens_cgroup_life life = {known ? known->made : 0, bpf_ktime_get_boot_ns()};

	bpf_map_update_elem(MAP(cgroup_lives), &id, &life, MAP_REPLACE);
	return 0;
}
