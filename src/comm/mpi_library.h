#pragma once

// The part of Open MPI's binary interface (libmpi.so.40) that the transport uses. The library is
// opened at run time, so no build needs it.

#include <cstddef>
#include <string>

namespace sluice::mpi {

using Communicator = struct OpaqueCommunicator*;
using Datatype = struct OpaqueDatatype*;
using ErrorHandler = struct OpaqueErrorHandler*;
using Request = struct OpaqueRequest*;

struct Status {
  int source;
  int tag;
  int error;
  int cancelled;
  size_t bytes;
};

inline constexpr int kSuccess = 0;
inline constexpr int kThreadSerialized = 2;
inline constexpr int kThreadMultiple = 3;

struct Library {
  // Throws DeviceError if Open MPI is not installed.
  static const Library& open();

  std::string describe(int code) const;

  Communicator world;
  Communicator no_communicator;
  Datatype byte;
  ErrorHandler errors_return;
  Request no_request;

  int (*init_thread)(int* argc, char*** argv, int required, int* provided);
  int (*initialized)(int* flag);
  int (*query_thread)(int* provided);
  int (*finalize)();
  int (*finalized)(int* flag);
  int (*error_string)(int code, char* text, int* length);

  Communicator (*comm_f2c)(int handle);
  int (*comm_dup)(Communicator from, Communicator* copy);
  int (*comm_set_errhandler)(Communicator communicator, ErrorHandler handler);
  int (*comm_rank)(Communicator communicator, int* rank);
  int (*comm_size)(Communicator communicator, int* size);

  int (*issend)(const void* data, int count, Datatype type, int to, int tag,
                Communicator communicator, Request* request);
  int (*irecv)(void* data, int count, Datatype type, int from, int tag, Communicator communicator,
               Request* request);
  int (*testsome)(int count, Request* requests, int* finished, int* indices, Status* statuses);
  int (*get_count)(const Status* status, Datatype type, int* count);
  int (*cancel)(Request* request);
};

}  // namespace sluice::mpi
