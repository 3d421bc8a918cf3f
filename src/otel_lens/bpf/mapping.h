/* Tells the agent at once that the current process, if watched, has mapped a file that a probe is waiting for. */
#pragma once
#include "owner.h"

/* `file` is the first 8 bytes of its name. */
LENS_INLINE int lens_tell_mapping(struct lens_state *lens, u64 file)
{
	struct lens_mapping mapping = {.notice = NOTICE_MAPPING, .pid = lens_pid(lens), .file = file};
	struct lens_origin origin;

	if (mapping.pid & PID_INVISIBLE || !lens_owner(lens, mapping.pid, &origin))
		return 0;
	if (!LENS_SEND(&mapping, RING_AND_WAKE))
		lens_drop(lens, DROP_RING_FULL);
	return 0;
}
