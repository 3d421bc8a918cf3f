/* The `file` probe's hooks for a kernel without kprobes. Every system call on the host runs them. */
#include "file/syscalls.h"

LENS_HOOK(sys_exit, 2) { return end_syscall(ctx[1]); }
LENS_HOOK(sys_enter, 2) { return begin_syscall((void *)ctx[0], ctx[1]); }
