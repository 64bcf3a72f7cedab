# libsluice_cuda.so. The lists of sources are set without nvcc too, for the tests' host build.
set(host_sources
  all_gather.cc
  buffer.cc
  context.cc
  cuda_backend.cc
  exchange.cc
  experts.cc
  linear.cc
  mixers.cc
  nccl_exchange.cc
  nccl_group.cc
  packing.cc
  rates.cc
  router.cc
  runtime.cc
  sampler.cc
  steps.cc
)
set(kernel_sources
  kernels/gemm.cu
  kernels/attention.cu
  kernels/attention_rows.cu
  kernels/delta_chunks.cu
  kernels/delta_conv.cu
  kernels/delta_norm.cu
  kernels/delta_tokens.cu
  kernels/exchange.cu
  kernels/pieces.cu
  kernels/probes.cu
  kernels/routing.cu
  kernels/rows.cu
  kernels/sampling.cu
)
list(TRANSFORM host_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM kernel_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(SLUICE_CUDA_HOST_SOURCES ${host_sources} PARENT_SCOPE)
set(SLUICE_CUDA_KERNEL_SOURCES ${kernel_sources} PARENT_SCOPE)
if(NOT SLUICE_CUDA)
  return()
endif()

sluice_kernel_units(kernel_units cu ${kernel_sources})
add_library(sluice_cuda_objects OBJECT ${kernel_units} ${host_sources} nccl.cc)
target_link_libraries(sluice_cuda_objects
  PUBLIC sluice_headers CUDA::cudart_static PRIVATE sluice_warnings)
sluice_compile_together(sluice_cuda_objects)
target_compile_options(sluice_cuda_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${SLUICE_NVCC_FLAGS}>")

# The few parts of the core that the back end calls are built into it again.
add_library(sluice_cuda MODULE
  plugin.cc
  ../../base/affinity.cc
  ../../base/dtype.cc
  ../../base/hadamard.cc
  ../../base/host.cc
  ../../base/int4.cc
  ../../base/scaling.cc
  ../../base/text.cc
  ../../base/thread_pool.cc
  ../../checkpoint/weight.cc
  ../../checkpoint/weight_views.cc
  ../../comm/messages.cc
  ../../spec/device.cc
  ../../spec/dispatch.cc
)
target_link_libraries(sluice_cuda PRIVATE sluice_cuda_objects sluice_warnings Threads::Threads
  ${CMAKE_DL_LIBS})
target_link_options(sluice_cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
set_target_properties(sluice_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  UNITY_BUILD ${SLUICE_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)

install(TARGETS sluice_cuda LIBRARY DESTINATION sluice COMPONENT python EXCLUDE_FROM_ALL)
if(NOT SKBUILD)
  include(GNUInstallDirs)
  install(TARGETS sluice_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

if(NOT SLUICE_BUILD_TESTS AND NOT SLUICE_BUILD_GPU_CHECK)
  return()
endif()
add_executable(sluice_cuda_moe_bench ${PROJECT_SOURCE_DIR}/benchmarks/cuda/moe_layer.cc)
target_link_libraries(sluice_cuda_moe_bench PRIVATE sluice_cuda_objects sluice_core sluice_warnings)
set_target_properties(sluice_cuda_moe_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
