/* Calls into the CUDA driver. Launches are timed only while the agent has `launch_returned` attached. */
#include "cuda/functions.h"
#include "ledger/gpu.h"

enum cuda_events {
	EVENT_LAUNCH = LENS_EVENT(OPERATION_LAUNCH),
	EVENT_MEMCPY,
	EVENT_SYNC,
	EVENT_ALLOC,
	EVENT_PIN,
	EVENT_CPU,
	NOTICE_NAME,
	NOTICE_LAUNCHING,
};

struct cuda_detail {
	u16 function, operation, direction, estimated;
};

struct cuda_note {
	u64 kernel, stream;
};

struct cuda_name {
	u32 notice, unused;
	u64 owner, handle;
	u64 same_as; /* if there is no name */
	char name[1024];
};

struct cuda_launching {
	u32 notice;
};

struct cuda_state {
	u32 burst;    /* its number, or 0 while launches are not timed */
	u32 reported; /* whether the agent knows that this burst has had a launch */
	u64 usual_ns; /* of anyone's quick launches */
	u64 names_lost;
};

#define NAMED_KERNELS 16

/* A thread's timed launches in its last burst, and the kernels that have spans of their own. */
struct cuda_launcher {
	u64 burst, count, busy_ns;
	u64 last; /* when its latest launch ended */
	u64 sample_ns;
	u64 named_for, named, kernels[NAMED_KERNELS];
};

LENS_EXPORT(enum, cuda_events);
LENS_EXPORT(enum, cuda_function);
LENS_EXPORT(enum, cuda_operation);
LENS_EXPORT(enum, cuda_end);
LENS_EXPORT(struct, cuda_detail);
LENS_EXPORT(struct, cuda_note);
LENS_EXPORT(struct, cuda_name);
LENS_EXPORT(struct, cuda_launching);
LENS_EXPORT_CONSTANT(STREAM_NONE);
LENS_EXPORT_CONSTANT(LAUNCH_FUNCTIONS);

LENS_MAP(cuda_state, MAP_ARRAY, u32, struct cuda_state, 1);
LENS_GROWING_HASH(cuda_launchers, u64, struct cuda_launcher, 4096); /* by task */

#define QUICK_NS 100000
/* A launch that takes longer is loading its module, which says nothing of the next. */
#define LOADING_NS 50000000

#ifdef LENS_BCC
#define task_struct___cuda task_struct
#else
KERNEL_TYPES_BEGIN
struct sched_entity___cuda {
	u64 sum_exec_runtime;
};
struct task_struct___cuda {
	struct sched_entity___cuda se;
};
KERNEL_TYPES_END
#endif

/* Returns the thread's CPU time. It advances only at timer ticks and switches, so it is right over many calls but
 * not for one. */
LENS_INLINE u64 cpu_ns(void)
{
	return CURRENT_AS(task_struct___cuda, se.sum_exec_runtime);
}

LENS_INLINE struct cuda_state *cuda(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(MAP(cuda_state), &zero);
}

LENS_INLINE struct cuda_launcher *launcher(struct lens_state *lens)
{
	u64 task = bpf_get_current_task();
	struct cuda_launcher *found = bpf_map_lookup_elem(MAP(cuda_launchers), &task);

	if (found)
		return found;
	bpf_map_update_elem(MAP(cuda_launchers), &task, lens->zeros, MAP_IF_NEW);
	return bpf_map_lookup_elem(MAP(cuda_launchers), &task);
}

#define ENTRY(name, kind, ...)                                                                                        \
	LENS_UPROBE(name)                                                                                             \
	{                                                                                                             \
		struct gpu_call call = {                                                                              \
			.function = FUNCTION_##name, .operation = OPERATION_##kind, .cpu_ns = cpu_ns(), __VA_ARGS__}; \
                                                                                                                      \
		if (gpu_call_open(CALLER_STACK, &call) && OPERATION_##kind <= OPERATION_SYNC)                         \
			lens_gpu_enter(call.pid);                                                                     \
		return 0;                                                                                             \
	}
CUDA_CALLS(ENTRY)

/* Estimates how long an untimed launch takes: the mean of the thread's timed launches, but never reaching back past
 * the end of its last one. */
LENS_INLINE u64 estimate(struct lens_state *lens, struct cuda_state *state, u64 now)
{
	struct cuda_launcher *thread = launcher(lens);
	u64 ns = state->usual_ns;

	if (!thread)
		return ns;
	if (thread->count)
		ns = thread->busy_ns / thread->count;
	if (ns > now - thread->last)
		ns = now - thread->last;
	thread->last = now;
	return ns;
}

/* Updates the estimates of a launch's duration from one that was timed. */
LENS_FUNC int learn(u64 start, u64 end)
{
	struct lens_state *lens = lens_state();
	struct cuda_state *state = cuda();
	struct cuda_launcher *thread;
	u64 ns = end - start;

	if (!lens || !state || !(thread = launcher(lens)))
		return 0;
	if (ns < QUICK_NS)
		state->usual_ns = state->usual_ns ? (7 * state->usual_ns + ns) / 8 : ns;
	if (thread->last && ns < LOADING_NS) {               /* a thread's first launch sets it up */
		u64 most = QUICK_NS + 4 * thread->sample_ns; /* only a run of slow launches says that more will be */

		if (state->burst && state->burst != thread->burst) {
			thread->burst = state->burst;
			thread->count = thread->busy_ns = 0;
		}
		thread->sample_ns = ns < most ? ns : most;
		thread->count++;
		thread->busy_ns += thread->sample_ns;
	}
	thread->last = end;
	return 0;
}

/* Returns the kernel handle to put in a launch's span. A model launches hundreds of kernels, so in each tick and
 * parent span only the first few keep their handles. The rest get 0, and are folded into one span. */
LENS_FUNC u64 named_kernel(u64 kernel, u64 parent)
{
	struct lens_state *lens = lens_state();
	struct cuda_launcher *thread = lens ? launcher(lens) : NULL;
	u64 known = 0, named;

	if (!thread)
		return 0;
	if (thread->named_for != (lens->epoch_began ^ parent)) {
		thread->named_for = lens->epoch_began ^ parent;
		thread->named = 0;
		__builtin_memset(thread->kernels, 0, sizeof(thread->kernels));
	}
	for (int i = 0; i < NAMED_KERNELS; i++)
		known |= lens_equal(kernel, thread->kernels[i]);
	named = thread->named;
	if (known || named >= NAMED_KERNELS)
		return kernel & -known;
	thread->kernels[named] = kernel;
	thread->named = named + 1;
	return kernel;
}

LENS_INLINE u64 kernel_in_span(struct lens_state *lens, struct lens_event *event, u64 kernel)
{
	bool folds = (lens->level == LEVEL_ALL || event->key.origin.traced) && !event->key.series.error;

	return folds ? named_kernel(kernel, event->key.origin.parent.span_id) : kernel;
}

LENS_INLINE int count_launch(u64 function, u64 kernel, u64 stream)
{
	struct lens_state *lens = lens_state();
	struct cuda_state *state = cuda();
	struct lens_origin origin;
	struct lens_event event;

	if (!lens || !state || !lens_origin(lens, &origin))
		return 0;
	lens_begin(&event, EVENT_LAUNCH, &origin, 0);
	event.start = event.end - estimate(lens, state, event.end);
	*LENS_DETAIL(&event, struct cuda_detail) = (struct cuda_detail){.function = function, .estimated = true};
	*LENS_NOTE(&event, struct cuda_note) = (struct cuda_note){kernel_in_span(lens, &event, kernel), stream};
	lens_record(lens, &event);
	return 0;
}

/* Opens a launch that will be timed. It needs its own stack frame: added to count_launch()'s, it would pass Linux
 * 5.10's limit. */
LENS_FUNC int time_launch(u64 stack, u64 function, u64 kernel, u64 stream)
{
	struct gpu_call call = {.function = function, .handle = kernel, .stream = stream, .cpu_ns = cpu_ns()};
	struct cuda_launching notice = {NOTICE_LAUNCHING};
	struct cuda_state *state = cuda();

	if (state && gpu_call_open(stack, &call) && !state->reported)
		state->reported = LENS_SEND(&notice, RING_AND_WAKE);
	return 0;
}

LENS_INLINE int launch(u64 *ctx, u16 function, u64 kernel, u64 stream)
{
	struct cuda_state *state = cuda();

	if (state && state->burst)
		return time_launch(CALLER_STACK, function, kernel, stream);
	return count_launch(function, kernel, stream);
}

#define LAUNCH(name, kernel, stream)                                 \
	LENS_UPROBE(name)                                            \
	{                                                            \
		return launch(ctx, FUNCTION_##name, kernel, stream); \
	}
CUDA_LAUNCHES(LAUNCH)

/* Returns whether an address is the host's or the GPU's, by trying to read it. A copy leaves its host pages
 * resident, and the CPU can never read the GPU's addresses. */
LENS_FUNC u64 end_at(u64 address)
{
	u8 byte;

	return bpf_probe_read_user(&byte, 1, (void *)address) ? FROM_DEVICE : FROM_HOST;
}

/* Sends a kernel's name to the agent. Thousands may come at once, so a quarter of the ring is left for other
 * notices. */
LENS_FUNC int report_name(u64 owner, u64 handle, u64 name, u64 same_as)
{
	struct cuda_state *state = cuda();
	struct cuda_name *notice = LENS_RESERVE(sizeof(*notice), LENS_RING_BYTES * 3 / 4);

	if (!notice) {
		if (state)
			ADD(state->names_lost, 1);
		return 0;
	}
	notice->notice = NOTICE_NAME;
	notice->owner = owner;
	notice->handle = handle;
	notice->same_as = same_as;
	bpf_probe_read_user_str(notice->name, sizeof(notice->name), (void *)name);
	bpf_ringbuf_submit(notice, lens_ring_flags());
	return 0;
}

LENS_FUNC int count_cpu(u64 owner, u64 ns)
{
	struct lens_series series = {.owner = owner, .kind = EVENT_CPU};
	struct lens_state *lens = lens_state();
	struct lens_totals *sums = lens && ns ? lens_totals(lens, &series, lens_epoch(lens)) : NULL;

	if (sums)
		ADD(sums->busy_ns, ns);
	return 0;
}

LENS_INLINE int record(struct gpu_call *call, s16 result, bool timed, bool launches)
{
	struct lens_state *lens = lens_state();
	struct lens_origin origin;
	struct lens_event event;
	u64 ns;

	if (!lens || !lens_origin(lens, &origin))
		return 0;
	if (!launches && call->operation == OPERATION_NAME)
		return timed && !result ? report_name(origin.owner, lens_user_word(call->to), call->from, call->handle)
		                        : 0;
	lens_begin(&event, LENS_EVENT(call->operation), &origin, call->start);
	event.key.series.error = result;
	event.size = result && call->operation == OPERATION_MEMCPY ? 0 : call->size;
	if (launches) {
		learn(event.start, event.end);
		call->handle = kernel_in_span(lens, &event, call->handle);
	} else if (call->operation <= OPERATION_SYNC) {
		ns = lens_duration(&event);
		event.queue_ns = ns > event.size ? ns - event.size : 0; /* 1 GB/s is a byte a nanosecond */
		lens_gpu_leave(event.size);
	}
	if (!launches && call->operation == OPERATION_MEMCPY && timed && !result) {
		if (!(call->direction & (FROM_HOST | FROM_DEVICE)))
			call->direction |= end_at(call->from);
		if (!(call->direction & (TO_HOST | TO_DEVICE)))
			call->direction |= end_at(call->to) << 2;
	}
	*LENS_DETAIL(&event, struct cuda_detail) =
		(struct cuda_detail){call->function, call->operation, call->direction, !timed};
	*LENS_NOTE(&event, struct cuda_note) = (struct cuda_note){call->handle, call->stream};
	lens_record(lens, &event);
	return count_cpu(origin.owner, cpu_ns() - call->cpu_ns);
}

LENS_INLINE int finish(u64 stack, s16 result, bool timed, bool launches)
{
	struct gpu_call *call = gpu_call_at(stack);

	if (!call || launches != (call->operation == OPERATION_LAUNCH)) /* functions may share an exit */
		return 0;
	record(call, result, timed, launches);
	return gpu_call_close();
}

LENS_UPROBE(call_returned)
{
	return finish(CALLER_STACK, FUNCTION_RESULT, true, false);
}

LENS_UPROBE(launch_returned)
{
	return finish(CALLER_STACK, FUNCTION_RESULT, true, true);
}

/* These end a call that goes out of sight, untimed. At a function's entry, they run after the entry program. */
LENS_UPROBE(call_departed)
{
	return finish(CALLER_STACK, 0, false, false);
}

LENS_UPROBE(launch_departed)
{
	struct gpu_call *call = gpu_call_at(CALLER_STACK);

	if (!call || call->operation != OPERATION_LAUNCH)
		return 0;
	count_launch(call->function, call->handle, call->stream);
	return gpu_call_close();
}

LENS_HOOK(sched_process_exit, struct task_struct *task)
{
	u64 task = bpf_get_current_task();

	gpu_call_close();
	bpf_map_delete_elem(MAP(cuda_launchers), &task);
	return 0;
}
