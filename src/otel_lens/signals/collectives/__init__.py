"""The verdict on a rank that keeps the others waiting. `mpi` and `nccl` find such ranks."""
