/* MPI jobs with known calls and bytes. The arguments are scenes, played in order. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define TIMES(n) for (int i = 0; i < (n); i++)
#define MIB (1 << 20)

static int rank, ranks;
static char out[MIB], in[MIB];

static double seconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* Ranks pair up, and each sends as many elements as its number and one. */
static void messages(void)
{
	int peer = rank ^ 1, own = rank + 1;
	MPI_Datatype vector, many[300];
	MPI_Request requests[2];
	MPI_Status status;

	TIMES(23)
	{
		MPI_Isend(out, own, MPI_DOUBLE, peer, 0, WORLD, requests);
		MPI_Recv(in, 1000, MPI_DOUBLE, peer, 0, WORLD, &status);
		MPI_Wait(requests, MPI_STATUS_IGNORE);
	}
	MPI_Type_vector(5, 3, 7, MPI_INT, &vector);
	MPI_Type_commit(&vector);
	MPI_Irecv(in, 100, MPI_INT, peer, 0, WORLD, requests);
	MPI_Send(out, 2, vector, peer, 0, WORLD);
	MPI_Waitall(1, requests, &status);
	MPI_Send(out, 1000, MPI_INT, MPI_PROC_NULL, 0, WORLD);
	MPI_Sendrecv(out, own, MPI_SHORT, peer, 0, in, 50, MPI_SHORT, peer, 0, WORLD, &status);

	TIMES(300) MPI_Type_contiguous(i + 1, MPI_CHAR, many + i); /* more than MPICH has room for at first */
	MPI_Type_commit(many + 299);
	MPI_Bcast(out, 3, many[299], 0, WORLD);
	TIMES(7) MPI_Allreduce(MPI_IN_PLACE, in, 11, MPI_INT, MPI_SUM, WORLD);
	PMPI_Reduce(out, in, 5, MPI_DOUBLE_INT, MPI_MAXLOC, 0, WORLD);
	MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, 13, MPI_CHAR, WORLD);
	MPI_Scatter(out, 17, MPI_CHAR, rank ? in : MPI_IN_PLACE, rank ? 17 : 0, MPI_CHAR, 0, WORLD);
	MPI_Reduce_scatter(out, in, (int[]){1, 1, 1, 1}, MPI_INT, MPI_SUM, WORLD);
#if MPI_VERSION >= 4
	MPI_Scan_c(out, in, 19, MPI_INT, MPI_SUM, WORLD);
#else
	MPI_Scan(out, in, 19, MPI_INT, MPI_SUM, WORLD);
#endif
	MPI_Barrier(WORLD);
	TIMES(300) MPI_Type_free(many + i);
	MPI_Type_free(&vector);
}

static void files(void)
{
	int own = 4096 * (rank + 1), fd;
	MPI_Status status;
	MPI_File file;
	char name[32];

	MPI_File_open(MPI_COMM_SELF, "absent", MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
	MPI_File_open(WORLD, "shared", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
	MPI_File_set_view(file, 0, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL);
	TIMES(5) MPI_File_write_at(file, rank * MIB + i * own, out, own, MPI_BYTE, MPI_STATUS_IGNORE);
	TIMES(3) MPI_File_write_at_all(file, (ranks + i) * MIB + rank * 8192, out, 1024, MPI_DOUBLE, &status);
	MPI_File_sync(file);
	MPI_Barrier(WORLD);
	MPI_File_read_at(file, (ranks + 2) * MIB + ranks * 8192 - 100, in, 4096, MPI_BYTE, &status);
	MPI_File_close(&file);

	sprintf(name, "posix.%d", rank);
	fd = open(name, O_CREAT | O_WRONLY, 0600);
	TIMES(11) if (write(fd, out, own) != own) abort();
	close(fd);
}

/* In each step every rank computes for 20 ms, and rank 1 then does `extra`. */
static void steps(int count, const char *extra)
{
	int fd = open("checkpoint", O_CREAT | O_WRONLY, 0600);
	MPI_File file;

	MPI_File_open(MPI_COMM_SELF, "checkpoint", MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
	while (count--) {
		const char *doing = rank == 1 ? extra : "";
		double end = seconds(CLOCK_THREAD_CPUTIME_ID) + (strcmp(doing, "compute") ? 0.02 : 0.12);

		while (seconds(CLOCK_THREAD_CPUTIME_ID) < end)
			;
		if (!strcmp(doing, "sleep"))
			usleep(100000);
		if (!strcmp(doing, "mpi_io"))
			TIMES(1000) MPI_File_write_at(file, 0, out, MIB, MPI_BYTE, MPI_STATUS_IGNORE);
		if (!strcmp(doing, "posix"))
			TIMES(1000) if (pwrite(fd, out, MIB, 0) != MIB) abort();
		MPI_Allreduce(out, in, 1, MPI_INT, MPI_MAX, WORLD);
	}
	MPI_File_close(&file);
}

/* Without end, rank 1 computes so many percent longer than the others. Rank 0 prints each of its waits. */
static void uneven(int percent)
{
	if (!rank)
		dprintf(1, "ready\n");
	for (;;) {
		double end = seconds(CLOCK_THREAD_CPUTIME_ID) + 0.0004 * (100 + (rank == 1) * percent), began;

		while (seconds(CLOCK_THREAD_CPUTIME_ID) < end)
			;
		began = seconds(CLOCK_REALTIME);
		MPI_Allreduce(out, in, 1, MPI_INT, MPI_MAX, WORLD);
		if (!rank)
			dprintf(1, "%f %f 1\n", began, seconds(CLOCK_REALTIME) - began);
	}
}

/* Each rank leaves its pid in a file, and waits for one called `go`. */
static void gate(void)
{
	char name[32];

	sprintf(name, "rank.%d.%d", rank, getpid());
	close(open(name, O_CREAT | O_WRONLY, 0600));
	while (access("go", F_OK))
		usleep(10000);
}

/* Loses the library's first page, as a long job may when memory is short. */
static void evict(void)
{
	Dl_info library;

	dladdr(MPI_Init, &library);
	madvise(library.dli_fbase, 4096, MADV_DONTNEED);
}

/* Prints the CPU time of a call. */
static void cost(int calls)
{
	double start = seconds(CLOCK_THREAD_CPUTIME_ID);

	TIMES(calls) MPI_Allreduce(out, in, 1, MPI_INT, MPI_SUM, WORLD);
	printf("%f\n", (seconds(CLOCK_THREAD_CPUTIME_ID) - start) / calls * 1e9);
}

int main(int count, char **arguments)
{
	MPI_Init(&count, &arguments);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &ranks);
	for (char **word = arguments + 1; *word; word++)
		if (!strcmp(*word, "messages"))
			messages();
		else if (!strcmp(*word, "files"))
			files();
		else if (!strcmp(*word, "evict"))
			evict();
		else if (!strcmp(*word, "gate"))
			gate();
		else if (!strcmp(*word, "steps"))
			steps(atoi(word[1]), word[2]), word += 2;
		else if (!strcmp(*word, "uneven"))
			uneven(atoi(*++word));
		else if (!strcmp(*word, "cost"))
			cost(atoi(*++word));
	return MPI_Finalize();
}
