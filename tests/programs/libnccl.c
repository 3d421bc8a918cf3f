/* A stand-in for NCCL. As there, a collective returns at once, without waiting for the other ranks. */
#include <stdlib.h>
#include <unistd.h>

#define API __attribute__((noipa)) int

typedef struct {
	char bytes[128];
} unique_id;

static int next_result, next_waits_for = -1;

void standInFailNext(int result)
{
	next_result = result;
}
/* The next call does not return until that descriptor can be read. */
void standInHangNext(int fd)
{
	next_waits_for = fd;
}

static int begin(void)
{
	int result = next_result, fd = next_waits_for;
	char byte;

	next_result = 0;
	next_waits_for = -1;
	if (fd >= 0 && read(fd, &byte, 1) < 0)
		abort();
	return result;
}

static int create(void **communicator)
{
	*communicator = malloc(1);
	return begin();
}

API ncclCommInitRank(void **communicator, int ranks, unique_id id, int rank)
{
	return create(communicator);
}
API ncclCommInitRankConfig(void **communicator, int ranks, unique_id id, int rank)
{
	return create(communicator);
}
API ncclCommInitRankScalable(void **communicator, int ranks, int rank, int n, unique_id *ids)
{
	return create(communicator);
}
API ncclCommInitAll(void **communicators, int count)
{
	while (count--)
		create(communicators + count);
	return 0;
}

API ncclCommSplit(void *parent, int color, int key, void **communicator)
{
	return create(communicator);
}

#define INSTANT(name)           \
	API name(void)          \
	{                       \
		return begin(); \
	}
INSTANT(ncclAllReduce)
INSTANT(ncclReduceScatter)
INSTANT(ncclBroadcast)
INSTANT(ncclGather)
INSTANT(ncclScatter)
INSTANT(ncclReduce)
INSTANT(ncclAllGather)
INSTANT(ncclAlltoAll)
INSTANT(ncclSend)
INSTANT(ncclRecv)
INSTANT(ncclGroupEnd)
INSTANT(ncclCommDestroy)
INSTANT(ncclCommAbort)

API ncclBcast(void)
{
	return ncclBroadcast();
}
