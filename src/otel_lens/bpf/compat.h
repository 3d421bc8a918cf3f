/* Tells the system calls of 32-bit programs from the others. */
#pragma once
#include "task.h"

KERNEL_TYPES_BEGIN
struct task_struct___compat {
	struct {
		unsigned long flags;
		u32 status;
	} thread_info;
};
KERNEL_TYPES_END

/* A 32-bit call has other numbers and registers. */
LENS_INLINE bool in_32_bit_call(void)
{
	struct task_struct___compat *task = (void *)CURRENT;

#ifdef LENS_ARCH_x86_64
	return KREAD(task, thread_info.status) & 2; /* TS_COMPAT */
#else
	return KREAD(task, thread_info.flags) >> 22 & 1; /* TIF_32BIT */
#endif
}
