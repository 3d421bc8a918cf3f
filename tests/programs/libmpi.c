/* An MPI of no known ABI, and with MAIN a program that calls it. */
int PMPI_Barrier(long communicator);
int PMPI_Bcast(void *buffer, int count, long type, int root, long communicator);

#ifdef MAIN
int main(void)
{
	for (int i = 0; i < 23; i++)
		PMPI_Bcast(&i, 1, 0x4c000405, 0, 0);
	return PMPI_Barrier(5) != 5;
}
#else
int PMPI_Barrier(long communicator)
{
	return communicator;
}

int PMPI_Bcast(void *buffer, int count, long type, int root, long communicator)
{
	return PMPI_Barrier(communicator) ? 1 : 0;
}
#endif
