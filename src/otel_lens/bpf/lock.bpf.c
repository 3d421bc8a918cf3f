/* Time that threads sleep waiting for locks: the application's, which are futexes, and the kernel's.
 *
 * A wait begins at a context switch and is classified at its wake-up, so no system call is hooked. */
#include "lens.h"
#include "syscall.h"

enum lock_events { EVENT_WAIT = LENS_EVENT(0) };
enum lock_kind { KIND_NONE, KIND_APPLICATION, KIND_KERNEL_MUTEX, KIND_KERNEL_RWSEM, KIND_KERNEL_OTHER };

struct lock_detail {
	u32 kind;
};

LENS_EXPORT(enum, lock_events);
LENS_EXPORT(enum, lock_kind);
LENS_EXPORT(struct, lock_detail);

enum { LCB_F_SPIN = 1, LCB_F_READ = 2, LCB_F_WRITE = 4, LCB_F_MUTEX = 32 };
enum { FUTEX_WAIT, FUTEX_WAKE, FUTEX_LOCK_PI = 6, FUTEX_WAIT_BITSET = 9, FUTEX_WAKE_BITSET, FUTEX_LOCK_PI2 = 13 };
#define FUTEX_PRIVATE 128
#define FUTEX_COMMAND 127
#define SYSCALL_FUTEX SYSCALL(202, 98)
#define STACK_POINTER_WORD SYSCALL(19, 31)
#define LOCKED_WITH_WAITERS 2
#define OWN_FRAMES 256
#define TASK_IS_EXITING 4

struct wait {
	struct lens_origin origin;
	u64 start, end;
	u64 futex;
	u64 kind; /* KIND_NONE until it is known to be for a lock */
};

struct futex {
	u64 id;
	u64 joined;    /* when a thread last began to wait on it */
	u64 signalled; /* when a thread that never waits on it last woke one that does */
};

struct contender {
	u64 lock;
	u32 tid, kind;
};

/* The arrays are caches, indexed by a hash: they take no lock and need no cleaning. A collision loses a wait. */
#define SLOTS 16384

LENS_MAP(lock_waits, MAP_HASH, u64, struct wait, 16384); /* by task */
LENS_MAP(lock_futexes, MAP_ARRAY, u32, struct futex, SLOTS);
LENS_MAP(lock_waiters, MAP_ARRAY, u32, u64, SLOTS); /* the threads that have waited on each futex */
LENS_MAP(lock_contenders, MAP_ARRAY, u32, struct contender, SLOTS);

LENS_INLINE u64 mix(u64 one, u64 other)
{
	return (one * 0x9e3779b97f4a7c15ULL + other) * 0xd6e8feb86659fd93ULL;
}

LENS_INLINE void *slot(void *array, u64 hash)
{
	u32 index = (hash >> 48) % SLOTS;

	return bpf_map_lookup_elem(array, &index);
}

LENS_INLINE struct contender *contender(u32 tid)
{
	u32 index = tid % SLOTS;

	return bpf_map_lookup_elem(MAP(lock_contenders), &index);
}

/* These two fire inside spinlocks, those of hash maps and ring buffers included: only arrays are safe here. */
LENS_HOOK(contention_end, void *lock, int result)
{
	u32 tid = bpf_get_current_pid_tgid();
	struct contender *thread = contender(tid);

	if (thread && thread->tid == tid && thread->lock == (u64)args->lock)
		thread->kind = KIND_NONE;
	return 0;
}

LENS_HOOK(contention_begin, void *lock, u32 flags)
{
	u32 flags = args->flags, tid;
	struct contender *thread;

	if (flags & LCB_F_SPIN)
		return 0;
	tid = bpf_get_current_pid_tgid();
	thread = contender(tid);
	if (thread)
		*thread = (struct contender){(u64)args->lock, tid,
		                             flags & LCB_F_MUTEX                  ? KIND_KERNEL_MUTEX
		                             : flags & (LCB_F_READ | LCB_F_WRITE) ? KIND_KERNEL_RWSEM
		                                                                  : KIND_KERNEL_OTHER};
	return 0;
}

/* Returns an id for the futex that the current system call names. */
LENS_INLINE u64 futex_id(u64 *registers)
{
	return mix(bpf_get_current_pid_tgid() >> 32, lens_syscall_arg(registers, 0));
}

/* Returns whether a FUTEX_WAIT is for a mutex. glibc's mutexes wait while their word is 2. So do musl's condition
 * variables, but their word is on the waiter's stack. */
LENS_INLINE bool is_mutex(u64 *registers)
{
	u64 stack;

	bpf_probe_read_kernel(&stack, sizeof(stack), registers + STACK_POINTER_WORD);
	return (u32)lens_syscall_arg(registers, 2) == LOCKED_WITH_WAITERS &&
	       lens_syscall_arg(registers, 0) - stack > OWN_FRAMES;
}

LENS_INLINE void read_futex(u64 *registers, struct wait *wait)
{
	u32 operation = lens_syscall_arg(registers, 1), command = operation & FUTEX_COMMAND;

	if (command == FUTEX_LOCK_PI || command == FUTEX_LOCK_PI2 || (command == FUTEX_WAIT && is_mutex(registers)))
		wait->kind = KIND_APPLICATION;
	/* Shared futexes are left out, since the idle workers of a process pool queue for the lock on its pipe. */
	else if ((command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET) && operation & FUTEX_PRIVATE)
		wait->futex = futex_id(registers);
}

LENS_FUNC int join_futex(u64 id, u64 now)
{
	u64 pair = mix(id, bpf_get_current_pid_tgid()), *waiter = slot(MAP(lock_waiters), pair);
	struct futex *futex = slot(MAP(lock_futexes), id);

	if (!futex || !waiter)
		return 0;
	if (futex->id != id)
		*futex = (struct futex){.id = id, .signalled = now};
	futex->joined = now;
	*waiter = pair;
	return 0;
}

LENS_FUNC int begin_wait(void)
{
	u64 *registers = lens_user_registers(), task = bpf_get_current_task();
	u32 tid = bpf_get_current_pid_tgid();
	struct contender *thread = contender(tid);
	struct lens_state *lens = lens_state();
	struct wait wait = {};

	if (lens_syscall_number(registers) == SYSCALL_FUTEX)
		read_futex(registers, &wait);
	else if (thread && thread->tid == tid)
		wait.kind = thread->kind;
	/* A thread that is killed in a wait leaves for the last time with that call still in its registers. */
	if (!(wait.kind || wait.futex) || KREAD((struct task_struct *)task, flags) & TASK_IS_EXITING)
		return 0;
	if (!lens || !lens_origin(lens, &wait.origin))
		return 0;
	wait.start = bpf_ktime_get_boot_ns();
	if (wait.futex)
		join_futex(wait.futex, wait.start);
	LENS_KEEP(lens, lock_waits, &task, &wait);
	return 0;
}

/* Decides, in the waker, whether a futex wait was for a lock.
 *
 * Other kinds of lock wait just as an idle thread pool does, and differ only in who wakes them. A lock is handed to
 * one waiter by a thread that has waited for it too. A pool is woken by a producer, which has not; and if its
 * workers then wake each other, their time before that was idle. */
LENS_INLINE void judge_wake(struct wait *wait)
{
	u64 *registers = lens_user_registers();
	u64 pair = mix(wait->futex, bpf_get_current_pid_tgid()), *waiter = slot(MAP(lock_waiters), pair);
	u32 command = lens_syscall_arg(registers, 1) & FUTEX_COMMAND;
	struct futex *futex = slot(MAP(lock_futexes), wait->futex);

	if (!futex || !waiter || futex->id != wait->futex || lens_syscall_number(registers) != SYSCALL_FUTEX ||
	    (command != FUTEX_WAKE && command != FUTEX_WAKE_BITSET) || futex_id(registers) != wait->futex)
		return;
	if (*waiter != pair || (u32)lens_syscall_arg(registers, 2) != 1) {
		futex->signalled = wait->end;
	} else if (futex->joined > wait->start && futex->signalled <= wait->start) {
		wait->kind = KIND_APPLICATION;
	}
}

LENS_HOOK(sched_waking, struct task_struct *task)
{
	u64 task = (u64)args->task;
	struct wait *wait = bpf_map_lookup_elem(MAP(lock_waits), &task);

	if (!wait)
		return 0;
	wait->end = bpf_ktime_get_boot_ns();
	if (wait->futex)
		judge_wake(wait);
	return 0;
}

LENS_FUNC int end_wait(u64 task)
{
	struct wait *wait = bpf_map_lookup_elem(MAP(lock_waits), &task);
	struct lens_state *lens = lens_state();
	struct lens_event event;

	if (!wait || !lens)
		return 0;
	if (wait->kind && wait->end) { /* with no wake-up, it never slept */
		lens_begin(&event, EVENT_WAIT, &wait->origin, wait->start);
		event.end = wait->end;
		LENS_DETAIL(&event, struct lock_detail)->kind = wait->kind;
		lens_record(lens, &event);
	}
	bpf_map_delete_elem(MAP(lock_waits), &task);
	return 0;
}

LENS_HOOK(sched_switch, bool preempted, struct task_struct *previous, struct task_struct *next)
{
	bool preempted = args->preempted;

	if (!preempted && (u32)bpf_get_current_pid_tgid())
		begin_wait();
	return end_wait((u64)args->next);
}
