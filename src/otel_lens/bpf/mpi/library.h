/* Which function of which MPI library a uprobe is on, and how many bytes its arguments name.
 *
 * One program serves some 200 functions, so that a library is attached with two links. Linux 5.10 cannot tell
 * a program where it is, so that is worked out from the address, once for each process and function. */
#pragma once
#include "lens.h"

#define MOST_LIBRARIES 64
#define MOST_FUNCTIONS 256
#define MOST_ARGUMENTS 12
#define MARK_WORDS 128
#define UNKNOWN (~0ULL)

enum mpi_abi { ABI_UNKNOWN, ABI_MPICH, ABI_OPEN_MPI };
enum mpi_kind { KIND_POINT, KIND_COLLECTIVE, KIND_FILE, KIND_FILE_COLLECTIVE, KIND_INIT };
enum mpi_sizing { SIZING_NONE, SIZING_EXACT, SIZING_CAPACITY, SIZING_UNKNOWN };

/* signals/mpi/functions.py explains these. */
struct mpi_function {
	u8 kind, wide, unsized;
	u8 sent, destination, in_place;
	u8 received, source, status;
};

/* Addresses count from the library's first byte. */
struct mpi_library {
	u64 mark; /* the sum of its first MARK_WORDS words; 0 in a free slot */
	u32 abi;
	u32 types; /* MPICH: the `kind` in its pool of datatypes. Open MPI: the size's place in a datatype. */
	u64 code_end;
	u32 data, data_end; /* where Hydra's name for the job may be */
	u32 functions[MOST_FUNCTIONS];
};

struct mpi_site {
	u64 owner, address;
};

struct mpi_place {
	u64 base;
	u32 library, function;
};

LENS_EXPORT(enum, mpi_abi);
LENS_EXPORT(enum, mpi_kind);
LENS_EXPORT(enum, mpi_sizing);
LENS_EXPORT_CONSTANT(MARK_WORDS);
LENS_MAP(mpi_functions, MAP_ARRAY, u32, struct mpi_function, MOST_FUNCTIONS);
LENS_MAP(mpi_libraries, MAP_ARRAY, u32, struct mpi_library, MOST_LIBRARIES);
LENS_MAP(mpi_places, MAP_LRU_HASH, struct mpi_site, struct mpi_place, 8192);

LENS_INLINE u32 user_int(u64 address)
{
	u32 value;

	bpf_probe_read_user(&value, sizeof(value), (void *)address);
	return value;
}

LENS_FUNC u64 mark_at(u64 base)
{
	u64 sum = 0;

	NO_UNROLL
	for (int i = 0; i < MARK_WORDS; i++)
		sum += lens_user_word(base + 8 * i);
	return sum;
}

/* If an address is a function of the library in this slot, notes which and returns 1. The page with the library's
 * mark may be evicted while a job runs, so it is not read again for the base address that the process is `known` to
 * have. */
LENS_FUNC int try_library(u64 owner, u64 address, u32 slot, u64 known)
{
	struct mpi_library *library = bpf_map_lookup_elem(MAP(mpi_libraries), &(u32){slot});

	if (!library || !library->mark)
		return 0;
	NO_UNROLL
	for (u32 function = 0; function < MOST_FUNCTIONS; function++) {
		u64 base = address - library->functions[function];

		if (base % 4096 || (base != known && mark_at(base) != library->mark))
			continue;
		bpf_map_update_elem(MAP(mpi_places), &(struct mpi_site){owner, address},
		                    &(struct mpi_place){base, slot, function}, MAP_REPLACE);
		return 1;
	}
	return 0;
}

/* Returns the size of an MPICH datatype, or UNKNOWN.
 *
 * A handle's top two bits say whether it is built in, or in the pool's first array, or in one of its blocks. An
 * object begins with its handle, which proves that it was found, and has its size in its second word. */
LENS_INLINE u64 mpich_type_size(u32 type, u64 pool)
{
	u64 stride, object;

	if (type >> 30 == 1)
		return type >> 8 & 0xff;
	if (type - 0x8c000000 < 5) /* MPI_FLOAT_INT and the other pairs */
		return 0x14060c0c08 >> 8 * (type & 7) & 0xff;
	stride = user_int(pool + 4);
	object = lens_user_word((pool + 15) & ~7) + stride * (type & 0x3ffffff);
	/* Releases differ in how far before `kind` the blocks are. */
	for (int back = 8; back <= 24 && user_int(object) != type; back += 8)
		object = lens_user_word(lens_user_word((pool & ~7) - back) + 8 * (type >> 12 & 0x3fff)) +
		         stride * (type & 0xfff);
	return type && user_int(object) == type ? lens_user_word(object + 8) : UNKNOWN;
}

LENS_FUNC u64 bytes_of(u64 count, u64 type, u64 base, u32 slot)
{
	struct mpi_library *library = bpf_map_lookup_elem(MAP(mpi_libraries), &slot);
	u64 size = UNKNOWN;

	if (!library || library->abi == ABI_UNKNOWN)
		return UNKNOWN;
	if (!count)
		return 0;
	if (library->abi == ABI_MPICH)
		size = mpich_type_size(type, base + library->types);
	else if (bpf_probe_read_user(&size, sizeof(size), (void *)type + library->types))
		return UNKNOWN;
	return size == UNKNOWN ? UNKNOWN : count * size;
}

/* Returns the bytes received according to an MPI_Status, or UNKNOWN. MPI_STATUS_IGNORE is 0 or 1. */
LENS_INLINE u64 bytes_in_status(u64 status, enum mpi_abi abi)
{
	u64 word;

	if (abi == ABI_UNKNOWN || status <= 1 ||
	    bpf_probe_read_user(&word, sizeof(word), (void *)status + (abi == ABI_MPICH ? 0 : 16)))
		return UNKNOWN;
	return abi == ABI_MPICH ? (word >> 33 << 32) + (u32)word : word; /* bit 32 says "cancelled" */
}

LENS_INLINE bool is_null_rank(s32 rank, enum mpi_abi abi)
{
	return abi != ABI_UNKNOWN && rank == (abi == ABI_MPICH ? -1 : -2);
}

LENS_INLINE bool is_in_place(u64 buffer, enum mpi_abi abi)
{
	return buffer == (abi == ABI_MPICH ? -1 : 1);
}
