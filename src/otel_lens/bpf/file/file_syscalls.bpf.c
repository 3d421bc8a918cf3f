/* The `file` probe's hooks for a kernel without kprobes. Every system call on the host runs them. */
#include "file/syscalls.h"

LENS_HOOK(sys_exit, u64 *registers, s64 result)
{
	return end_syscall(args->result);
}
LENS_HOOK(sys_enter, u64 *registers, s64 number)
{
	return begin_syscall(args->registers, args->number);
}
