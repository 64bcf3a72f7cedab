# A CUDA runtime and device on the host. Link it first: its headers hide two of the back end's.
add_library(sluice_cuda_shim STATIC
  emulation/async_copies.cc
  emulation/block.cc
  emulation/collectives.cc
  emulation/device.cc
  emulation/fiber.cc
  emulation/ipc.cc
  emulation/launch.cc
  emulation/memory.cc
  emulation/memory_api.cc
  emulation/nccl.cc
  emulation/overlap.cc
  emulation/stream.cc
  emulation/tensor_core.cc
  emulation/wgmma.cc
)
target_include_directories(sluice_cuda_shim PUBLIC .)
target_link_libraries(sluice_cuda_shim PRIVATE sluice_headers sluice_warnings)
# Device code casts pointers freely and unrolls by pragma. As on a GPU, a misaligned access traps.
target_compile_options(sluice_cuda_shim INTERFACE
  -fno-strict-aliasing -Wno-unknown-pragmas -fsanitize=alignment -fno-sanitize-recover=alignment)
target_link_options(sluice_cuda_shim INTERFACE -fsanitize=alignment)
