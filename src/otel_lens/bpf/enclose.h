/* Nests the agent's own spans: an MPI-IO call encloses file operations, which enclose block requests.
 *
 * Whether an operation becomes a span, and whether it is folded with others, is known only when it ends, which is
 * after the events inside it. So each operation gets a number, its mark, and the events inside it carry that mark.
 * It keeps them from being folded with another operation's, and sensor/nesting.py finds their parent among the
 * thread's spans with that mark. */
#pragma once
#include "lens.h"

/* Begins an operation of the current, watched thread, and returns the time. lens_leave() must end it. Operations
 * that may be folded together must pass the same `identity`. */
LENS_INLINE u64 lens_enter(struct lens_state *lens, enum lens_layer layer, u64 identity)
{
	u64 now = bpf_ktime_get_boot_ns();
	struct lens_enclosures *open;
	struct lens_enclosure *own;
	u32 tid;

	if (lens->level < LEVEL_TRACED)
		return now;
	tid = lens_tid(lens);
	open = bpf_map_lookup_elem(MAP(enclosures), &tid);
	if (!open) {
		lens->enclosing = true;
		bpf_map_update_elem(MAP(enclosures), &tid, lens->zeros, MAP_IF_NEW);
		open = bpf_map_lookup_elem(MAP(enclosures), &tid);
		if (!open)
			return now;
	}
	own = &open->layers[layer];
	own->start = now;
	own->slow_ns = lens->slow_ns[LENS_PROBE];
	own->mark = ((identity * GOLDEN_RATIO + own->outliers) * GOLDEN_RATIO >> 50) << 2 | (layer + 1);
	return now;
}

/* lens_record() for an operation that lens_enter() began. */
LENS_INLINE void lens_leave(struct lens_state *lens, enum lens_layer layer, struct lens_event *event)
{
	struct lens_enclosures *open = bpf_map_lookup_elem(MAP(enclosures), &event->key.origin.tid);

	if (open) {
		struct lens_enclosure *own = &open->layers[layer];

		event->key.mark = own->mark;
		if (layer == LAYER_FILE)
			event->key.origin.inside = open->layers[LAYER_CALL].mark;
		own->mark = 0;
		if (lens_duration(event) > own->slow_ns)
			own->outliers++;
	}
	lens_record(lens, event);
}

/* Marks an origin that was just read as being inside its thread's innermost operation. */
LENS_INLINE void lens_read_enclosure(struct lens_state *lens, struct lens_origin *origin)
{
	struct lens_enclosures *open = lens->enclosing ? bpf_map_lookup_elem(MAP(enclosures), &origin->tid) : NULL;

	if (open)
		origin->inside = open->layers[LAYER_FILE].mark ?: open->layers[LAYER_CALL].mark;
}
