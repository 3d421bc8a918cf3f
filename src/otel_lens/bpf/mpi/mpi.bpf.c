/* Calls into MPI, and the work that each rank does between its collectives. */
#include "enclose.h"
#include "mpi/rank.h"
#include "uprobe.h"

KERNEL_TYPES_BEGIN
struct task_struct___mpi {
	struct {
		u64 sum_exec_runtime;
	} se;
	struct {
		u64 run_delay;
	} sched_info;
};
KERNEL_TYPES_END

/* EVENT_WORK is a rank's work before a collective. Its size is the CPU time of that work. */
enum mpi_events { EVENT_CALL = LENS_EVENT(0), EVENT_SIZED_CALL, EVENT_WORK };

struct mpi_detail {
	u64 owner;
	u32 function, sizing;
};

/* `own` is elapsed time less the thread's waits for a CPU, and `ran` is its CPU time. */
struct clocks {
	u64 own, ran;
};

struct mpi_thread {
	u64 stack, start; /* of the open call; `stack` is 0 if there is none */
	u64 caller;       /* its return address */
	u64 departed;     /* whether the last call went out of sight, and so may still be running */
	struct mpi_place place;
	struct lens_origin origin;
	u64 arguments[16];  /* from 1; the rest are 0 */
	struct clocks left; /* when it last stopped waiting for other ranks */
	struct clocks work; /* since its last collective */
};

/* An event's error holds the MPI error's class and the library's ABI, and a bit that keeps it from being 0. */
#define ERROR_CLASS_MASK 0x7f
#define ERROR_ABI_SHIFT 8
#define ERROR_PRESENT (1 << 12)

LENS_EXPORT_CONSTANT(ERROR_CLASS_MASK);
LENS_EXPORT_CONSTANT(ERROR_ABI_SHIFT);
LENS_EXPORT_CONSTANT(ERROR_PRESENT);
LENS_EXPORT(enum, mpi_events);
LENS_EXPORT(struct, mpi_detail);
LENS_MAP(mpi_threads, MAP_HASH, u64, struct mpi_thread, 4096);

#define ARGUMENT(n) thread->arguments[(n) & 15]

LENS_INLINE struct mpi_thread *this_thread(void)
{
	return bpf_map_lookup_elem(MAP(mpi_threads), &(u64){bpf_get_current_task()});
}

LENS_INLINE struct mpi_function *function_of(struct mpi_thread *thread)
{
	return bpf_map_lookup_elem(MAP(mpi_functions), &thread->place.function);
}

LENS_INLINE struct clocks clocks_at(u64 now)
{
	struct task_struct___mpi *task = (void *)CURRENT;
	u64 waited = KERNEL_HAS(task, sched_info.run_delay) ? KREAD(task, sched_info.run_delay) : 0;

	return (struct clocks){now - waited, KREAD(task, se.sum_exec_runtime)};
}

LENS_INLINE bool is_file(struct mpi_function *function)
{
	return function->kind == KIND_FILE || function->kind == KIND_FILE_COLLECTIVE;
}

/* Returns the bytes that a count and a datatype stand for. `count` is the position of the first of the two
 * arguments. */
LENS_INLINE u64 named_bytes(struct mpi_thread *thread, struct mpi_function *function, u8 count)
{
	if (!count)
		return UNKNOWN;
	return bytes_of(function->wide ? ARGUMENT(count) : (u32)ARGUMENT(count), ARGUMENT(count + 1),
	                thread->place.base, thread->place.library);
}

/* Returns the open call's bytes, shifted left by two, with an `enum mpi_sizing` in the low bits. */
LENS_FUNC u64 measure(int returned)
{
	struct mpi_thread *thread = this_thread();
	struct mpi_function *function = thread ? function_of(thread) : NULL;
	struct mpi_library *library = thread ? bpf_map_lookup_elem(MAP(mpi_libraries), &thread->place.library) : NULL;
	u64 sent = 0, received = 0, sizing = SIZING_EXACT;

	if (!function || !library || !(function->sent | function->received | function->unsized))
		return SIZING_NONE;
	if (function->sent && !is_null_rank(ARGUMENT(function->destination), library->abi)) {
		bool in_place = !is_file(function) && is_in_place(ARGUMENT(function->sent - 1), library->abi);

		sent = named_bytes(thread, function, in_place ? function->in_place : function->sent);
	}
	FORGET_MEMORY();
	if (function->received && !is_null_rank(ARGUMENT(function->source), library->abi)) {
		received = returned ? bytes_in_status(ARGUMENT(function->status), library->abi) : UNKNOWN;
		if (received == UNKNOWN) {
			received = named_bytes(thread, function, function->received);
			sizing = SIZING_CAPACITY;
		}
	}
	return function->unsized || sent == UNKNOWN || received == UNKNOWN ? SIZING_UNKNOWN
	                                                                   : (sent + received) << 2 | sizing;
}

LENS_FUNC int record_call(u64 end, u64 measured, s32 error)
{
	struct lens_state *lens = lens_state();
	struct mpi_thread *thread = this_thread();
	struct mpi_function *function = thread ? function_of(thread) : NULL;
	u32 sizing = measured & 3;
	struct lens_event event;

	if (!lens || !function)
		return 0;
	lens_begin(&event, EVENT_CALL + ((sizing ^ sizing >> 1) & 1), &thread->origin, thread->start);
	event.end = end;
	event.size = measured >> 2;
	event.key.series.error = error;
	*LENS_DETAIL(&event, struct mpi_detail) =
		(struct mpi_detail){thread->origin.owner, thread->place.function, sizing};
	if (is_file(function))
		lens_leave(lens, LAYER_CALL, &event);
	else
		lens_record(lens, &event);
	return 0;
}

LENS_FUNC int record_work(void)
{
	struct lens_state *lens = lens_state();
	struct mpi_thread *thread = this_thread();
	struct lens_event event;

	if (!lens || !thread)
		return 0;
	lens_begin(&event, EVENT_WORK, &thread->origin, 0);
	event.end = thread->work.own;
	event.size = thread->work.ran;
	LENS_DETAIL(&event, struct mpi_detail)->owner = thread->origin.owner;
	lens_add_to_totals(lens, &event);
	thread->work = (struct clocks){};
	return 0;
}

LENS_FUNC int note_rank(u64 end, u32 abi)
{
	struct lens_state *lens = lens_state();
	struct mpi_thread *thread = this_thread();
	struct mpi_rank *rank;

	if (!lens || !thread)
		return 0;
	rank = bpf_map_lookup_elem(MAP(mpi_ranks), &thread->origin.owner);
	if (!rank) {
		introduce_rank(thread->origin.owner, thread->place.base, thread->place.library);
		rank = bpf_map_lookup_elem(MAP(mpi_ranks), &thread->origin.owner);
		if (!rank) {
			lens_drop(lens, DROP_PROCESSES_FULL);
			return 0;
		}
		rank->pid = lens_pid(lens);
		rank->base = thread->place.base;
		rank->library = thread->place.library;
		rank->abi = abi;
		rank->first = thread->start;
	}
	rank->latest = end;
	return 0;
}

/* Ends the open call. If it has not been seen to return, it has no duration and no result. */
LENS_FUNC int finish(int returned, u32 result)
{
	struct mpi_thread *thread = this_thread();
	struct mpi_function *function = thread ? function_of(thread) : NULL;
	struct mpi_library *library = thread ? bpf_map_lookup_elem(MAP(mpi_libraries), &thread->place.library) : NULL;
	u64 end;

	if (!function || !library)
		return 0;
	thread->stack = 0;
	if (!returned && function->kind == KIND_INIT) /* too early to tell the job */
		return 0;
	end = returned ? bpf_ktime_get_boot_ns() : thread->start;
	note_rank(end, library->abi);
	/* MPICH keeps an error's class in the low bits of its code. The agent needs the ABI to name it. */
	record_call(end, result ? SIZING_NONE : measure(returned),
	            result ? ERROR_PRESENT | library->abi << ERROR_ABI_SHIFT | (result & ERROR_CLASS_MASK) : 0);
	if (!returned) {
		thread->left = thread->work = (struct clocks){};
	} else if (function->kind != KIND_FILE) {
		if (thread->left.own && (function->kind == KIND_COLLECTIVE || function->kind == KIND_FILE_COLLECTIVE))
			record_work();
		thread->left = clocks_at(bpf_ktime_get_boot_ns());
	}
	return 0;
}

/* Opens a call, filling in all of the thread's record but the arguments, and returns whether the call is to be
 * watched. After a departure, the library's calls to itself are recognised by `caller`, their return address. */
LENS_FUNC int begin(u64 address, u64 stack, u64 caller)
{
	struct lens_state *lens = lens_state();
	u64 task = bpf_get_current_task();
	struct mpi_function *function;
	struct mpi_library *library;
	struct mpi_thread *thread;
	struct lens_origin origin;
	struct mpi_place *place;

	if (!lens || !lens_origin(lens, &origin) || !origin.owner)
		return 0;
	thread = this_thread();
	if (!thread || thread->origin.owner != origin.owner) {
		bpf_map_update_elem(MAP(mpi_threads), &task, lens->zeros, MAP_REPLACE);
		thread = this_thread();
	}
	place = place_of(&(struct mpi_site){origin.owner, address});
	if (!thread || !place) {
		lens_drop(lens, DROP_PENDING_FULL);
		return 0;
	}
	thread->place = *place;
	function = function_of(thread);
	library = bpf_map_lookup_elem(MAP(mpi_libraries), &thread->place.library);
	if (!function || !library || (thread->departed && caller - thread->place.base < library->code_end))
		return 0;
	thread->origin = origin;
	thread->stack = stack;
	thread->caller = caller;
	thread->departed = false;
	thread->start =
		is_file(function) ? lens_enter(lens, LAYER_CALL, thread->place.function) : bpf_ktime_get_boot_ns();
	if (function->kind != KIND_FILE && thread->left.own) {
		struct clocks now = clocks_at(thread->start);

		thread->work.own += now.own > thread->left.own ? now.own - thread->left.own : 0;
		thread->work.ran += now.ran - thread->left.ran;
	}
	return 1;
}

/* Returns whether the thread is still inside its open call. An exception or longjmp() leaves a call unseen. The
 * next call from that frame then overwrites the return address, where that is on the stack. */
LENS_INLINE bool is_inside(struct mpi_thread *thread, u64 stack)
{
#ifdef LENS_ARCH_x86_64
	return stack < thread->stack && lens_user_word(thread->stack - 8) == thread->caller;
#else
	return stack < thread->stack;
#endif
}

LENS_UPROBE(call_entered)
{
	struct mpi_thread *thread = this_thread();
	u64 stacked[MOST_ARGUMENTS - IN_REGISTERS];

	if (thread && thread->stack) {
		if (is_inside(thread, CALLER_STACK)) /* the library calls itself */
			return 0;
		finish(false, 0);
	}
	if (!begin(INSTRUCTION_POINTER, CALLER_STACK, RETURN_ADDRESS) || !(thread = this_thread()))
		return 0;
	bpf_probe_read_user(stacked, sizeof(stacked), (void *)CALLER_STACK);
	UNROLL
	for (int i = 0; i < MOST_ARGUMENTS; i++)
		thread->arguments[i + 1] = i < IN_REGISTERS ? FUNCTION_ARG(i) : stacked[i - IN_REGISTERS];
	return 0;
}

LENS_UPROBE(call_returned)
{
	struct mpi_thread *thread = this_thread();

	return thread && thread->stack == CALLER_STACK ? finish(true, FUNCTION_RESULT) : 0;
}

/* Ends a call that goes out of sight, untimed. At a function's entry, it runs after call_entered. */
LENS_UPROBE(call_departed)
{
	struct mpi_thread *thread = this_thread();

	if (!thread || thread->stack != CALLER_STACK)
		return 0;
	thread->departed = true;
	return finish(false, 0);
}

LENS_HOOK(sched_process_exit, struct task_struct *task)
{
	bpf_map_delete_elem(MAP(mpi_threads), &(u64){bpf_get_current_task()});
	return 0;
}
