/* Our publisher calls a function on each thread before its first span, with the address of the variable that will
 * hold that span. This uprobe notes the address, so `run` misses no span. */
#include "lens.h"
#include "uprobe.h"

LENS_UPROBE(thread_ready)
{
	u64 task = bpf_get_current_task(), variable = FUNCTION_ARG(0);
	struct lens_state *lens = lens_state();
	struct lens_origin origin;

	if (lens && lens_owner(lens, lens_pid(lens), &origin)) {
		lens->publishing = lens->announcing = true;
		LENS_KEEP(lens, announced_threads, &task, &variable);
	}
	return 0;
}
