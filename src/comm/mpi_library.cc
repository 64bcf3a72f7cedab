#include "comm/mpi_library.h"

#include <dlfcn.h>

#include <array>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice::mpi {
namespace {

constexpr const char* kLibraryName = "libmpi.so.40";

// Looks in the whole process, because a program that links MPI holds its own copies of the handles.
template <typename Pointer>
void find_symbol(const char* name, Pointer& pointer) {
  void* address = dlsym(RTLD_DEFAULT, name);
  if (address == nullptr) throw DeviceError(concat(kLibraryName, " has no ", name));
  pointer = reinterpret_cast<Pointer>(address);
}

Library load_library() {
  // Global, since Open MPI's plugins take their symbols from it.
  if (dlopen(kLibraryName, RTLD_NOW | RTLD_GLOBAL) == nullptr) {
    throw DeviceError(
        concat("Open MPI cannot be loaded (", dlerror(), "); on Debian, install openmpi-bin"));
  }
  Library library{};
  find_symbol("ompi_mpi_comm_world", library.world);
  find_symbol("ompi_mpi_comm_null", library.no_communicator);
  find_symbol("ompi_mpi_byte", library.byte);
  find_symbol("ompi_mpi_errors_return", library.errors_return);
  find_symbol("ompi_request_null", library.no_request);
  find_symbol("MPI_Init_thread", library.init_thread);
  find_symbol("MPI_Initialized", library.initialized);
  find_symbol("MPI_Query_thread", library.query_thread);
  find_symbol("MPI_Finalize", library.finalize);
  find_symbol("MPI_Finalized", library.finalized);
  find_symbol("MPI_Error_string", library.error_string);
  find_symbol("MPI_Comm_f2c", library.comm_f2c);
  find_symbol("MPI_Comm_dup", library.comm_dup);
  find_symbol("MPI_Comm_set_errhandler", library.comm_set_errhandler);
  find_symbol("MPI_Comm_rank", library.comm_rank);
  find_symbol("MPI_Comm_size", library.comm_size);
  find_symbol("MPI_Issend", library.issend);
  find_symbol("MPI_Irecv", library.irecv);
  find_symbol("MPI_Testsome", library.testsome);
  find_symbol("MPI_Get_count", library.get_count);
  find_symbol("MPI_Cancel", library.cancel);
  return library;
}

}  // namespace

const Library& Library::open() {
  static const Library library = load_library();
  return library;
}

std::string Library::describe(int code) const {
  constexpr int kMaxErrorString = 256;
  std::array<char, kMaxErrorString + 1> text{};
  int length = 0;
  error_string(code, text.data(), &length);
  return text.data();
}

}  // namespace sluice::mpi
