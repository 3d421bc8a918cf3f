"""What a report must say of the files that it was made from, where they are not one whole recording."""

from typing import Literal, NamedTuple

#: `cut`: the file stops before the recording did. `lost`: lines are missing within it. `growing`: it is
#: still being written. `earlier` and `later`: a part before or after it was not read. `foreign`: it holds
#: nothing from otel-lens.
GapKind = Literal["cut", "lost", "growing", "earlier", "later", "foreign"]


class Gap(NamedTuple):
    """One way in which a file falls short of a whole recording."""

    kind: GapKind
    file: str
    #: The Unix time at which the file's data ends or, for `earlier`, begins. It is 0 if there is none.
    time_ns: int = 0
