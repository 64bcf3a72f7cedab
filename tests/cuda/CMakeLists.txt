add_library(sluice_cuda_checks STATIC
  checks/model_checks.cc
  checks/moe_checks.cc
  checks/moe_layers.cc
  checks/op_checks.cc
  checks/scenario.cc
  checks/serving_checks.cc
)
target_include_directories(sluice_cuda_checks PUBLIC .)
target_link_libraries(sluice_cuda_checks PRIVATE sluice_headers sluice_warnings)
sluice_compile_together(sluice_cuda_checks)

set(backend_checks checks/engine_rank_checks.cc checks/rank_checks.cc)

# On a real GPU. The back end is loaded from beside the program.
if(TARGET sluice_cuda)
  add_executable(sluice_gpu_check check_main.cc ${backend_checks})
  sluice_compile_together(sluice_gpu_check)
  target_link_libraries(sluice_gpu_check PRIVATE
    sluice_core sluice_cuda_objects sluice_cuda_checks sluice_warnings)
  set_target_properties(sluice_gpu_check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_dependencies(sluice_gpu_check sluice_cuda)
elseif(SLUICE_BUILD_GPU_CHECK)
  message(FATAL_ERROR "The GPU check needs the CUDA back end, and so nvcc on the PATH")
endif()

# On the emulated device, whose fibres are written for x86-64.
if(SLUICE_BUILD_TESTS AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  find_package(GTest CONFIG REQUIRED)
  include(GoogleTest)
  add_subdirectory(shim)

  # Unlike nvcc, GCC does not know that a thread's index is small, and warns of bounds in vain.
  sluice_kernel_units(kernel_units cxx ${SLUICE_CUDA_KERNEL_SOURCES})
  set_source_files_properties(${kernel_units} PROPERTIES COMPILE_OPTIONS -Wno-array-bounds)
  add_library(sluice_emulated_backend OBJECT ${SLUICE_CUDA_HOST_SOURCES} ${kernel_units})
  add_library(sluice_emulated_checks OBJECT ${backend_checks})
  add_executable(sluice_cuda_tests emulated_backend_test.cc scenario_test.cc shim_test.cc)
  foreach(target sluice_emulated_backend sluice_emulated_checks sluice_cuda_tests)
    sluice_compile_together(${target})
    target_compile_options(${target} PRIVATE -O1)
    target_include_directories(${target} PRIVATE .)
    target_link_libraries(${target} PRIVATE sluice_cuda_shim sluice_headers sluice_warnings)
  endforeach()
  set(emulated sluice_emulated_backend sluice_emulated_checks sluice_cuda_shim sluice_core
    sluice_cuda_checks)
  target_link_libraries(sluice_cuda_tests PRIVATE ${emulated} GTest::gmock_main)

  # For `make gpu-rehearsal`: the same two files as for a real GPU.
  add_library(sluice_emulated_cuda MODULE EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/src/backend/cuda/plugin.cc)
  target_link_libraries(sluice_emulated_cuda PRIVATE sluice_emulated_backend sluice_cuda_shim sluice_core)
  add_executable(sluice_emulated_gpu_check EXCLUDE_FROM_ALL check_main.cc)
  target_link_libraries(sluice_emulated_gpu_check PRIVATE ${emulated})
  add_dependencies(sluice_emulated_gpu_check sluice_emulated_cuda)
  set_target_properties(sluice_emulated_cuda PROPERTIES
    OUTPUT_NAME sluice_cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)
  set_target_properties(sluice_emulated_gpu_check PROPERTIES
    OUTPUT_NAME sluice_gpu_check RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)

  gtest_discover_tests(sluice_cuda_tests
    NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
endif()
