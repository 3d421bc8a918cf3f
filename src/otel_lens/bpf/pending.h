/* A table of events that have begun and not yet ended, keyed by a kernel address.
 *
 * It is for events so frequent that a hash table's two locked operations for each would be much of the probe's
 * cost. An event takes the array slot that its address hashes to, and spills into a hash table only if that is
 * taken.
 *
 * LENS_PENDING(name, type, entries) defines the maps, and name_find(), name_forget() and two ways to add:
 * name_keep() counts the loss if there is no room, and name_put() only returns false. */
#pragma once
#include "shared.h"

#define PENDING_SLOT_BITS 11
/* `entries` is a power of two. */
#define PENDING_SLOTS(entries) ((entries) / 4 < 1 << PENDING_SLOT_BITS ? (entries) / 4 : 1 << PENDING_SLOT_BITS)

struct lens_slot {
	u64 address;
	u32 claims;  /* its holder, and those who are trying */
	u32 spilled; /* how many of its addresses are in the hash table */
};

/* Tries to take a slot, and returns whether it did.
 *
 * Linux 5.10 has no compare-and-swap. Whoever adds a claim and then sees no other has the slot; two at once may
 * both give up. `address` is only ever added to, so the writes of successive holders may land in any order. */
LENS_INLINE bool lens_claim(struct lens_slot *slot, u64 address)
{
	ADD(slot->claims, 1);
	if (*(volatile u32 *)&slot->claims != 1) {
		ADD(slot->claims, -1);
		return false;
	}
	ADD(slot->address, address);
	return true;
}

#ifdef LENS_BCC
/* With every function inlined, the slots' branches are more than the verifier will follow. */
#define PENDING_TABLE(name, type, entries)                                            \
	LENS_INLINE type *name##_find(u64 address)                                    \
	{                                                                             \
		return bpf_map_lookup_elem(MAP(name), &address);                      \
	}                                                                             \
	LENS_INLINE void name##_forget(u64 address)                                   \
	{                                                                             \
		bpf_map_delete_elem(MAP(name), &address);                             \
	}                                                                             \
	LENS_INLINE bool name##_put(u64 address, type *value)                         \
	{                                                                             \
		return !bpf_map_update_elem(MAP(name), &address, value, MAP_REPLACE); \
	}
#else
#define PENDING_TABLE(name, type, entries)                                                                 \
	struct name##_slot {                                                                               \
		struct lens_slot head;                                                                     \
		type value;                                                                                \
	};                                                                                                 \
	LENS_MAP(name##_slots, MAP_ARRAY, u32, struct name##_slot, PENDING_SLOTS(entries));                \
	LENS_GROWING_HASH(name, u64, type, entries);                                                       \
                                                                                                           \
	LENS_INLINE struct name##_slot *name##_slot_of(u64 address)                                        \
	{                                                                                                  \
		u32 index = (address * GOLDEN_RATIO >> (64 - PENDING_SLOT_BITS)) % PENDING_SLOTS(entries); \
                                                                                                           \
		return address ? bpf_map_lookup_elem(MAP(name##_slots), &index) : NULL;                    \
	}                                                                                                  \
                                                                                                           \
	LENS_INLINE type *name##_find(u64 address)                                                         \
	{                                                                                                  \
		struct name##_slot *slot = name##_slot_of(address);                                        \
                                                                                                           \
		if (slot && slot->head.address == address)                                                 \
			return &slot->value;                                                               \
		return slot && slot->head.spilled ? bpf_map_lookup_elem(MAP(name), &address) : NULL;       \
	}                                                                                                  \
                                                                                                           \
	LENS_INLINE void name##_forget(u64 address)                                                        \
	{                                                                                                  \
		struct name##_slot *slot = name##_slot_of(address);                                        \
                                                                                                           \
		if (slot && slot->head.address == address) {                                               \
			ADD(slot->head.address, -address);                                                 \
			ADD(slot->head.claims, -1);                                                        \
		} else if (slot && slot->head.spilled && !bpf_map_delete_elem(MAP(name), &address)) {      \
			ADD(slot->head.spilled, -1);                                                       \
		}                                                                                          \
	}                                                                                                  \
                                                                                                           \
	LENS_INLINE bool name##_put(u64 address, type *value)                                              \
	{                                                                                                  \
		struct name##_slot *slot = name##_slot_of(address);                                        \
                                                                                                           \
		if (!slot)                                                                                 \
			return true;                                                                       \
		name##_forget(address);                                                                    \
		if (lens_claim(&slot->head, address))                                                      \
			slot->value = *value;                                                              \
		else if (bpf_map_update_elem(MAP(name), &address, value, MAP_REPLACE))                     \
			return false;                                                                      \
		else                                                                                       \
			ADD(slot->head.spilled, 1);                                                        \
		return true;                                                                               \
	}
#endif

#define LENS_PENDING(name, type, entries)                                               \
	PENDING_TABLE(name, type, entries)                                              \
	LENS_INLINE void name##_keep(struct lens_state *lens, u64 address, type *value) \
	{                                                                               \
		if (!name##_put(address, value))                                        \
			lens_drop(lens, DROP_PENDING_FULL);                             \
	}
