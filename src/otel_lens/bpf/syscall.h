/* The system call that the current task is in, from its saved registers: no hook on system calls is needed. */
#pragma once
#include "task.h"

#ifdef LENS_ARCH_x86_64
#define SYSCALL_NUMBER_WORD 15
#define SYSCALL_ARG_WORD(n) ((n) == 0 ? 14 : (n) == 1 ? 13 : (n) == 2 ? 12 : (n) == 3 ? 7 : (n) == 4 ? 9 : 8)
#define SYSCALL(x86_64, aarch64) x86_64
#else
#define SYSCALL_NUMBER_WORD 35
#define SYSCALL_ARG_WORD(n) ((n) == 0 ? 34 : (n))
#define SYSCALL(x86_64, aarch64) aarch64
#endif

/* Returns the current task's saved user registers, which lie at the top of its kernel stack. */
LENS_INLINE u64 *lens_user_registers(void)
{
	struct task_struct *task = CURRENT;

#ifndef LENS_BCC
	if (KERNEL_HAS_HELPER(BPF_FUNC_task_pt_regs))
		return bpf_task_pt_regs(bpf_get_current_task_btf());
#endif
	return KREAD(task, stack) + KERNEL_STACK_TOP - KERNEL_SIZE(struct pt_regs);
}

/* Returns the system call's number. It is negative outside a system call, as in a page fault. */
LENS_INLINE s32 lens_syscall_number(u64 *registers)
{
	s32 number;

	bpf_probe_read_kernel(&number, sizeof(number), registers + SYSCALL_NUMBER_WORD);
	return number;
}

LENS_INLINE u64 lens_syscall_arg(u64 *registers, int n)
{
	u64 argument;

	bpf_probe_read_kernel(&argument, sizeof(argument), registers + SYSCALL_ARG_WORD(n));
	return argument;
}

/* Returns the current task's open file with that descriptor, or NULL. */
LENS_INLINE struct file *lens_open_file(u32 fd)
{
	struct task_struct *task = CURRENT;
	struct files_struct *files = KREAD(task, files);
	struct fdtable *table = KREAD(files, fdt);
	struct file *file = NULL;

	if (fd < KREAD(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof(file), KREAD(table, fd) + fd);
	return file;
}
