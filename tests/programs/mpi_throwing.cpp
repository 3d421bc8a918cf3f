// Sets an error handler that throws, waits for a line, and catches what a bad call throws through MPI.
#define OMPI_SKIP_MPICXX
#include <cstdio>
#include <mpi.h>

static void handler(MPI_Comm *, int *code, ...)
{
	throw *code;
}

int main()
{
	MPI_Errhandler made;

	MPI_Init(nullptr, nullptr);
	MPI_Comm_create_errhandler(handler, &made);
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, made);
	getchar();
	try {
		MPI_Send(&made, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
	} catch (...) {
		puts("caught");
	}
	return MPI_Finalize();
}
