! The same collective through the old bindings and those of Fortran 2008.
subroutine old(values)
  use mpi
  integer :: values(9), error
  call MPI_Allreduce(MPI_IN_PLACE, values, 9, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
end

program job
  use mpi_f08
  integer :: values(9) = 1
  call MPI_Init()
  call old(values)
  call MPI_Allreduce(MPI_IN_PLACE, values, 4, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
  call MPI_Finalize()
end
