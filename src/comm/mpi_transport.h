#pragma once

#include <memory>

#include "comm/transport.h"

namespace sluice {

// As mpirun says, or 1 without it. These two do not load MPI.
int mpi_world_size();
int mpi_ranks_on_this_host();

// All of mpirun's ranks. Unless the program has started MPI itself, this does, and destroying the
// transport waits for the other ranks and ends MPI. After a fault MPI is left running, so that
// mpirun takes this process's exit as a failure and ends the job.
std::unique_ptr<Transport> join_mpi_world();

// The ranks of the caller's communicator, given as MPI_Comm_c2f gives it. The caller has started
// MPI with MPI_THREAD_MULTIPLE. Messages travel on a duplicate, apart from the caller's own.
std::unique_ptr<Transport> join_mpi_communicator(int fortran_handle);

}  // namespace sluice
