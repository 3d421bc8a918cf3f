// Sets an error handler that throws, catches what a bad call throws through MPI, and calls on from deeper.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <cstdio>
#include <mpi.h>

static void handler(MPI_Comm *, int *code, ...)
{
	throw *code;
}

struct Guard {
	~Guard()
	{
		puts("destroyed");
	}
};

[[gnu::noinline]] static bool deeper()
{
	return MPI_Barrier(MPI_COMM_WORLD) != MPI_SUCCESS;
}

int main()
{
	MPI_Errhandler made;

	MPI_Init(nullptr, nullptr);
	MPI_Comm_create_errhandler(handler, &made);
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, made);
	try {
		Guard guard;
		MPI_Send(&made, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
	} catch (...) {
		puts("caught");
	}
	return deeper() || MPI_Finalize();
}
