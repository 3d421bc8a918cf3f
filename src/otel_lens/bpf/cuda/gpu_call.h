/* A call into a GPU library, kept from its entry to its return. The agent reads those that are still open.
 *
 * Linux 5.10 cannot tell a program which function it is attached to, so each function has its own entry program,
 * which only notes the arguments. Finding the owner takes much more code, so one return program does that for all. */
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

LENS_GROWING_HASH(gpu_calls, u64, struct gpu_call, 4096);

/* Returns the current thread's key. NCCL calls CUDA, so a thread may be in one call of each probe. A task's address
 * is aligned, which leaves its low bits free for the probe's number. */
LENS_INLINE u64 gpu_call_key(void)
{
	return bpf_get_current_task() | LENS_PROBE;
}

/* Notes that the current thread has entered a call, and returns false if it is not watched or there is no room. If
 * the library calls one of its own exported functions, the inner call replaces the outer one. */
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

/* Returns the thread's open call if its caller has this stack pointer, else NULL. */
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
