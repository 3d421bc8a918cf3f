/* Hooks on functions of user-space libraries. The agent attaches them, file by file.
 *
 * There are no return probes: a C++ exception or a cancelled thread cannot unwind past one. A program that ends a
 * call is attached to the function's own return instructions, which workload/exits.py finds. */
#pragma once
#include "parent.h"

/* From Linux 6.13 a program that uses much stack gets a private stack for each CPU. Uprobes can be preempted, so
 * two threads could overwrite each other's. Disabling preemption does not help, as 6.13 and 6.14 then refuse calls
 * to LENS_FUNCs. But a program with a tail call keeps the task's stack, so each makes one, into an empty table. */
#ifdef LENS_BCC
#define KEEP_TASK_STACK(ctx) bpf_tail_call_((u64)MAP(no_programs), ctx, 0)
#else
KERNEL_TYPES_BEGIN
struct bpf_prog_aux {
	void *priv_stack_ptr;
};
KERNEL_TYPES_END
#define KEEP_TASK_STACK(ctx) \
	(KERNEL_HAS((struct bpf_prog_aux *)0, priv_stack_ptr) ? bpf_tail_call(ctx, MAP(no_programs), 0) : 0)
#endif

#define INSTRUCTION_POINTER ctx[SAVED_IP]
#define STACK_POINTER ctx[SAVED_SP]

/* At a function's entry, return or tail call: its caller's stack pointer and its return address. And how many
 * arguments are in registers. */
#ifdef LENS_ARCH_x86_64
#define CALLER_STACK (STACK_POINTER + 8)
#define RETURN_ADDRESS lens_user_word(STACK_POINTER)
#define IN_REGISTERS 6
#else
#define CALLER_STACK STACK_POINTER
#define RETURN_ADDRESS ctx[SAVED_LR]
#define IN_REGISTERS 8
#endif

LENS_MAP(no_programs, MAP_PROGRAMS, u32, u32, 1);

#define LENS_UPROBE(name)                      \
	LENS_INLINE int name##_body(u64 *ctx); \
	LENS_PROGRAM("uprobe/" #name, name)    \
	{                                      \
		KEEP_TASK_STACK(ctx);          \
		name##_body(ctx);              \
		return 0;                      \
	}                                      \
	LENS_INLINE int name##_body(u64 *ctx)
