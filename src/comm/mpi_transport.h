#pragma once

#include <memory>

#include "comm/transport.h"

namespace sluice {

// Whether mpirun started this process as one of several ranks. These three do not load MPI.
bool launched_by_mpi();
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
