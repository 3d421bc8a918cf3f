/* Reads the state and the current span of the thread that is leaving its CPU, for the probes on sched_switch. The
 * first probe to ask for the span reads it, and the others reuse that. */
#pragma once
#include "parent.h"

KERNEL_TYPES_BEGIN
struct task_struct___switch {
	unsigned long nvcsw, nivcsw;
	unsigned int __state;
};
/* Until 2f064a59a11f ("sched: Change task_struct::state"). */
struct task_struct___long_state {
	long state;
};
KERNEL_TYPES_END

LENS_INLINE u32 current_state(void)
{
	if (KERNEL_HAS((struct task_struct___switch *)0, __state))
		return CURRENT_AS(task_struct___switch, __state);
	return KREAD((struct task_struct___long_state *)CURRENT, state);
}

struct switched_span {
	u64 number;                /* the thread's id and how often it has been switched */
	struct lens_parent parent; /* zeros unless it is sampled */
	u64 found;
};

LENS_MAP(switched_spans, MAP_PERCPU_ARRAY, u32, struct switched_span, 1); /* interrupts are off in a switch */

LENS_INLINE struct switched_span *last_switched_span(void)
{
	return bpf_map_lookup_elem(MAP(switched_spans), &(u32){0});
}

LENS_FUNC int read_switched_span(u32 pid, u64 number)
{
	struct switched_span *span = last_switched_span();
	struct lens_thread_context context;

	if (!span)
		return 0;
	*span = (struct switched_span){.number = number, .found = lens_find_record(pid, &context) != 0};
	if (span->found && context.flags & 1)
		span->parent = context.span;
	return 0;
}

LENS_INLINE struct switched_span *switched_span(u32 pid)
{
	u32 switches = CURRENT_AS(task_struct___switch, nvcsw) + CURRENT_AS(task_struct___switch, nivcsw);
	u64 number = bpf_get_current_pid_tgid() << 32 | switches;
	struct switched_span *span = last_switched_span();

	if (span && span->number != number)
		read_switched_span(pid, number);
	return span;
}
