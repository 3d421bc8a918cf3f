/* A call into a GPU library, kept from its entry to its return. The agent reads those that stay open.
 *
 * Linux 5.10 cannot tell a program which function it is on, so each function has its own. These only note
 * their arguments. Finding the owner is much more code, and one program does it for all, at the return. */
#pragma once
#include "lens.h"
#include "uprobe.h"

/* Arguments count from 1, as in the libraries' manuals. */
#define ARG(n) \
	((n) <= IN_REGISTERS ? FUNCTION_ARG((n) - 1) : lens_user_word(CALLER_STACK + 8 * ((n) - 1 - IN_REGISTERS)))

struct gpu_call {
	u64 start, stack, cpu_ns;
	u64 size, stream;
	u64 handle, to, from; /* as its function uses them */
	u32 pid, tid;
	u16 function, operation;
	u32 direction;
};

LENS_MAP(gpu_calls, MAP_HASH, u64, struct gpu_call, 4096);

/* NCCL calls CUDA, so a thread may be in one call of each probe. A task's address leaves room for that. */
LENS_INLINE u64 gpu_call_key(void)
{
	return bpf_get_current_task() | LENS_PROBE;
}

/* If the library calls one of its own exported functions, the inner call takes the outer one's place. */
LENS_INLINE bool gpu_call_open(u64 stack, struct gpu_call *call)
{
	struct lens_state *lens = lens_state();
	struct lens_process *process;
	u64 key = gpu_call_key();

	if (!lens)
		return false;
	call->pid = lens_pid(lens);
	process = bpf_map_lookup_elem(MAP(processes), &call->pid);
	if (process ? process->role > ROLE_WATCHED || process->outside : lens->scope < SCOPE_CGROUPS)
		return false;
	call->tid = lens_tid(lens);
	call->stack = stack;
	call->start = bpf_ktime_get_boot_ns();
	if (!bpf_map_update_elem(MAP(gpu_calls), &key, call, MAP_REPLACE))
		return true;
	lens_drop(lens, DROP_PENDING_FULL);
	return false;
}

/* The thread's open call, if it is the one whose caller has that stack pointer. */
LENS_INLINE struct gpu_call *gpu_call_at(u64 stack)
{
	u64 key = gpu_call_key();
	struct gpu_call *call = bpf_map_lookup_elem(MAP(gpu_calls), &key);

	return call && call->stack == stack ? call : NULL;
}

LENS_INLINE int gpu_call_close(void)
{
	u64 key = gpu_call_key();

	return bpf_map_delete_elem(MAP(gpu_calls), &key);
}
