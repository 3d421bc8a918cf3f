/* One MPI-IO call, which writes 23 bytes and then lasts until there is a file called `go`. */
#include <mpi.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pwrite(int fd, const void *bytes, size_t size, off_t offset)
{
	ssize_t written = syscall(SYS_pwrite64, fd, bytes, size, offset);

	while (size == 23 && access("go", F_OK))
		usleep(10000);
	return written;
}

int main(void)
{
	static char bytes[23];
	MPI_File file;

	MPI_Init(NULL, NULL);
	MPI_File_open(MPI_COMM_SELF, "data", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
	MPI_File_write_at(file, 0, bytes, sizeof(bytes), MPI_BYTE, MPI_STATUS_IGNORE);
	MPI_File_close(&file);
	return MPI_Finalize();
}
