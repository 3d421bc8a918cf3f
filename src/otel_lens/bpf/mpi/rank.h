/* Copies the environment variables that say which rank of which job a process is. That is done at its first call,
 * so the process may be gone by the time the agent looks. signals/mpi/ranks.py interprets them. */
#pragma once
#include "mpi/library.h"

#define LAUNCHER_VARIABLES 11
#define TEXT_WORDS 16
#define MOST_DATA_PAGES 256

struct mpi_rank {
	u64 first, latest; /* the start of its first call and the end of its last; 0 until the rest is filled in */
	u64 pid, base;
	u32 library, abi;
	u64 texts[LAUNCHER_VARIABLES + 1][TEXT_WORDS]; /* the last is the name of Hydra's key-value store */
};

struct mpi_control {
	struct lens_variable variables[LAUNCHER_VARIABLES];
	struct mpi_rank no_rank; /* too big for the stack */
};

LENS_MAP(mpi_control, MAP_ARRAY, u32, struct mpi_control, 1);
LENS_MAP(mpi_ranks, MAP_HASH, u64, struct mpi_rank, 1024); /* by owner; the agent removes them */

LENS_INLINE struct mpi_control *control(void)
{
	return bpf_map_lookup_elem(MAP(mpi_control), &(u32){0});
}

LENS_FUNC int find_place(u64 owner, u64 address)
{
	struct mpi_rank *rank = bpf_map_lookup_elem(MAP(mpi_ranks), &owner);

	if (rank && try_library(owner, address, rank->library, rank->base))
		return 0;
	NO_UNROLL
	for (u32 slot = 0; slot < MOST_LIBRARIES; slot++)
		if (try_library(owner, address, slot, 0))
			break;
	return 0;
}

LENS_INLINE struct mpi_place *place_of(struct mpi_site *site)
{
	struct mpi_place *place = bpf_map_lookup_elem(MAP(mpi_places), site);

	if (place)
		return place;
	find_place(site->owner, site->address);
	return bpf_map_lookup_elem(MAP(mpi_places), site);
}

LENS_FUNC int copy_text(u64 owner, u64 number, u64 text)
{
	struct mpi_rank *rank = bpf_map_lookup_elem(MAP(mpi_ranks), &owner);
	u64 words[TEXT_WORDS] = {};

	if (!rank || number > LAUNCHER_VARIABLES)
		return 0;
	bpf_probe_read_user_str(words, sizeof(words), (void *)text);
	__builtin_memcpy(rank->texts[number], words, sizeof(words));
	return 0;
}

/* Copies one environment variable if it is a launcher's. Returns 0 at the environment's end. */
LENS_FUNC int note_variable(u64 owner, u64 pointer)
{
	struct mpi_control *wanted = control();
	u64 text = lens_user_word(pointer), head[3];

	if (!wanted || !text)
		return 0;
	bpf_probe_read_user(head, sizeof(head), (void *)text);
	NO_UNROLL
	for (u64 number = 0; number < LAUNCHER_VARIABLES; number++) {
		u64 differs = 0;

		for (int word = 0; word < 3; word++)
			differs |= (head[word] ^ wanted->variables[number].text[word]) &
			           wanted->variables[number].mask[word];
		if (!differs)
			copy_text(owner, number, text);
	}
	return 1;
}

LENS_FUNC int note_variables(u64 owner, u64 pointers)
{
	NO_UNROLL
	for (int i = 0; i < 64; i++)
		if (!note_variable(owner, pointers + 8 * i))
			return 0;
	return 1;
}

/* Returns the first of 16 pointers that points to "kvs_" and a digit, or 0. */
LENS_FUNC u64 store_among(u64 pointers)
{
	u64 words[16], head;

	if (bpf_probe_read_user(words, sizeof(words), (void *)pointers))
		return 0;
	NO_UNROLL
	for (int i = 0; i < 16; i++) {
		if (words[i] < 1 << 22 || words[i] >> 48)
			continue;
		head = lens_user_word(words[i]);
		if ((head & 0xf0ffffffff) == 0x305f73766b)
			return words[i];
	}
	return 0;
}

LENS_FUNC u64 store_in_page(u64 page)
{
	u64 store = 0;

	if (bpf_probe_read_user(&store, 1, (void *)page)) /* never touched */
		return 0;
	NO_UNROLL
	for (int at = 0; at < 4096; at += 128)
		if ((store = store_among(page + at)))
			break;
	return store;
}

/* Hydra, MPICH's launcher, puts nothing in the environment that names the job. It sends the name over a socket
 * during MPI_Init, and a variable of the library, which has no symbol, points to it from then on. */
LENS_FUNC int note_store(u64 owner, u64 data, u64 end)
{
	u64 store = 0;

	NO_UNROLL
	for (u64 page = 0; page < MOST_DATA_PAGES && !store; page++) {
		OPAQUE(end);
		if (data + 4096 * page >= end)
			return 0;
		store = store_in_page(data + 4096 * page);
	}
	return store ? copy_text(owner, LAUNCHER_VARIABLES, store) : 0;
}

LENS_FUNC int introduce_rank(u64 owner, u64 base, u32 slot)
{
	struct mpi_library *library = bpf_map_lookup_elem(MAP(mpi_libraries), &slot);
	struct mpi_control *shared = control();
	struct task_struct *task = CURRENT;
	struct mm_struct *mm = KREAD(task, mm);
	u64 stack = KREAD(mm, start_stack), environment = stack + 8 * (lens_user_word(stack) + 2);

	if (!library || !shared || bpf_map_update_elem(MAP(mpi_ranks), &owner, &shared->no_rank, MAP_IF_NEW))
		return 0;
	NO_UNROLL
	for (int step = 0; step < 64; step++)
		if (!note_variables(owner, environment + 8 * 64 * step))
			break;
	return note_store(owner, base + library->data, base + library->data_end);
}
