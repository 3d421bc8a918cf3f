"""The functions that are watched, and which of their arguments say how much data they move."""

from typing import NamedTuple


class MpiFunction(NamedTuple):
    """A watched function. Most fields are positions of arguments, counted from 1, or 0 for none.

    The argument before a count is its buffer, and the one after it is its datatype.
    """

    name: str
    kind: str
    #: The count of what the rank contributes, and the peer, which may be MPI_PROC_NULL.
    sent: int = 0
    destination: int = 0
    #: The count that stands for `sent` if that one's buffer is MPI_IN_PLACE.
    in_place: int = 0
    received: int = 0
    source: int = 0
    status: int = 0
    #: It moves data, but its arguments do not say how much.
    unsized: bool = False
    #: Its counts have 64 bits.
    wide: bool = False

    @property
    def symbol(self) -> str:
        """The symbol to probe. `MPI_X` is an alias of it, or a profiling library's wrapper around it."""
        return f"PMPI_{self.name.capitalize()}{'_c' * self.wide}"


def _alike(kind: str, names: str, **arguments: int) -> list[MpiFunction]:
    return [MpiFunction(name, kind)._replace(**arguments) for name in names.split()]  # type: ignore[arg-type]


def _collectives(names: str, **arguments: int) -> list[MpiFunction]:
    """Returns these collectives and their non-blocking forms."""
    return _alike("collective", " ".join(f"{name} i{name}" for name in names.split()), **arguments)


_WITH_DATA = (
    *_alike("point", "send ssend bsend rsend isend issend ibsend irsend", sent=2, destination=4),
    *_alike("point", "recv", received=2, source=4, status=7),
    *_alike("point", "irecv", received=2, source=4),
    *_alike("point", "mrecv", received=2, status=5),
    *_alike("point", "imrecv", received=2),
    *_alike("point", "sendrecv", sent=2, destination=4, received=7, source=9, status=12),
    *_alike("point", "sendrecv_replace", sent=2, destination=4, received=2, source=6, status=9),
    *_collectives("bcast neighbor_allgather neighbor_allgatherv neighbor_alltoall", sent=2),
    *_collectives("reduce allreduce scan exscan reduce_scatter_block", sent=3, in_place=3),
    *_collectives("gather allgather alltoall", sent=2, in_place=5),
    *_collectives("gatherv allgatherv", sent=2),
    *_collectives("scatter", sent=5, in_place=2),
    *_collectives("scatterv", sent=6),
    *_collectives("alltoallv alltoallw reduce_scatter neighbor_alltoallv neighbor_alltoallw", unsized=True),
    *_alike("file", "file_write file_write_shared file_iwrite file_iwrite_shared", sent=3),
    *_alike("file", "file_write_at file_iwrite_at", sent=4),
    *_alike("file", "file_read file_read_shared", received=3, status=5),
    *_alike("file", "file_read_at", received=4, status=6),
    *_alike("file", "file_iread file_iread_shared", received=3),
    *_alike("file", "file_iread_at", received=4),
    *_alike("file_collective", "file_write_all file_write_all_begin file_iwrite_all", sent=3),
    *_alike("file_collective", "file_write_ordered file_write_ordered_begin", sent=3),
    *_alike("file_collective", "file_write_at_all file_write_at_all_begin file_iwrite_at_all", sent=4),
    *_alike("file_collective", "file_read_all file_read_ordered", received=3, status=5),
    *_alike("file_collective", "file_read_at_all", received=4, status=6),
    *_alike("file_collective", "file_read_all_begin file_read_ordered_begin file_iread_all", received=3),
    *_alike("file_collective", "file_read_at_all_begin file_iread_at_all", received=4),
)

FUNCTIONS = (
    *_WITH_DATA,
    *(function._replace(wide=True) for function in _WITH_DATA),
    *_alike("init", "init init_thread"),
    *_alike("point", "wait waitall waitany waitsome probe mprobe"),
    *_alike("point", "start startall", unsized=True),
    *_collectives("barrier"),
    *_alike("collective", "comm_dup comm_split comm_split_type comm_create cart_create win_fence finalize"),
    *_alike("file", "file_delete"),
    # Those that move no data are here for their time, and as they call other functions of MPI.
    *_alike("file_collective", "file_open file_close file_sync file_set_view file_set_size file_set_info"),
    *_alike("file_collective", "file_set_atomicity file_preallocate file_seek_shared"),
)
