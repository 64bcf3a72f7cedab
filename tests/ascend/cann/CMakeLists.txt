# A stand-in for CANN, for tests only: see README.md. This folder also configures on its own.
cmake_minimum_required(VERSION 3.22)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(sluice_cann LANGUAGES CXX)
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
  set(CMAKE_CXX_VISIBILITY_PRESET hidden)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  add_library(sluice_warnings INTERFACE)
  target_compile_options(sluice_warnings INTERFACE -Wall -Wextra -Wshadow -Werror)
  find_package(Threads REQUIRED)
  enable_testing()
endif()

set(SLUICE_CANN_ROOT ${CMAKE_BINARY_DIR}/cann CACHE INTERNAL "Where the stand-in is laid out")
set(toolkit ${SLUICE_CANN_ROOT}/toolkit)
add_custom_target(sluice_cann)

# Compiles a target's sources as one unit, with these flags.
function(cann_compile target)
  target_include_directories(${target} PRIVATE .)
  target_compile_options(${target} PRIVATE ${ARGN})
  target_link_libraries(${target} PRIVATE sluice_warnings)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# All state and the heavy loops. It stays loaded, as its threads may outlive a dlclose.
add_library(cann_core SHARED
  core/delta_rule.cc
  core/expert_rows.cc
  core/group.cc
  core/handles.cc
  core/machine.cc
  core/matrix.cc
  core/memory.cc
  core/operator.cc
  core/status.cc
  core/stream.cc
  core/tensor.cc
  simulator/core.cc
  simulator/trace.cc
)
cann_compile(cann_core -O1 -ftree-vectorize -fopenmp-simd -march=native)
set_target_properties(cann_core PROPERTIES
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${toolkit}/lib64)
target_link_libraries(cann_core PRIVATE Threads::Threads)
target_link_options(cann_core PUBLIC LINKER:-z,nodelete)

add_library(cann_runtime OBJECT runtime/acl.cc runtime/descriptors.cc runtime/graphs.cc
  runtime/hccl.cc runtime/ipc.cc)
add_library(cann_stock OBJECT
  stock/attention.cc
  stock/dispatch_combine.cc
  stock/elementwise.cc
  stock/gated_delta.cc
  stock/indexing.cc
  stock/matmul.cc
  stock/routing.cc
  stock/rows.cc
)
if(SLUICE_SANITIZE)
  set(operator_flags -O0)
else()
  set(operator_flags -O1)
endif()
cann_compile(cann_runtime -O0)
cann_compile(cann_stock ${operator_flags})

# Links lib<name>.so, which exports only the names that match the further arguments.
function(cann_library name objects)
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: ${ARGN}; local: *; };\n")
  add_library(cann_${name} SHARED $<TARGET_OBJECTS:${objects}>)
  target_link_libraries(cann_${name} PRIVATE cann_core)
  target_link_options(cann_${name} PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
  set_target_properties(cann_${name} PROPERTIES
    OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${toolkit}/lib64 LINK_DEPENDS ${exports})
  add_dependencies(sluice_cann cann_${name})
endfunction()

cann_library(acl_rt cann_runtime aclrt* aclmdlRI* aclsys* aclInit aclGetRecentErrMsg)
cann_library(nnopbase cann_runtime aclCreate* aclDestroy*)
cann_library(hccl cann_runtime Hccl*)
cann_library(opapi_transformer cann_stock aclnnMoe* aclnnFused* aclnnGrouped* aclnn*DeltaRule*)
cann_library(opapi cann_stock aclnn*)

# sluice's own kernels on PTO's simulator, whose assertions must stay on.
set(SLUICE_PTO_HEADERS "" CACHE PATH "PTO's headers, as `make pto` downloads them")
if(SLUICE_PTO_HEADERS)
  add_library(cann_simulator OBJECT simulator/library.cc)
  target_include_directories(cann_simulator PRIVATE simulator ../../../src)
  target_include_directories(cann_simulator SYSTEM PRIVATE ${SLUICE_PTO_HEADERS})
  cann_compile(cann_simulator -O2 -march=native -fno-strict-aliasing -UNDEBUG -D__CPU_SIM)
  cann_library(sluice_ascend_a2 cann_simulator sluice_ascend_kernels)
  cann_library(sluice_ascend_a5 cann_simulator sluice_ascend_kernels)

  # PTO's cost-model build applies the chip's rules for types and layouts.
  set(here ${CMAKE_CURRENT_SOURCE_DIR})
  set(cost_model ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -D__COSTMODEL -D__NPU_ARCH__=2201
    -DPTO_COMM_NOT_SUPPORTED -I${here}/cost_model -I${here} -I${here}/../../../src
    -isystem ${SLUICE_PTO_HEADERS} ${here}/cost_model/kernels.cc)
  add_test(NAME CostModel.TakesTheKernels COMMAND ${cost_model})
  add_test(NAME CostModel.RefusesAnIllegalType COMMAND ${cost_model} -DWITH_AN_ILLEGAL_INSTRUCTION)
  set_tests_properties(CostModel.RefusesAnIllegalType PROPERTIES
    PASS_REGULAR_EXPRESSION "static assertion failed[^\n]*TADD")
endif()

find_package(GTest CONFIG REQUIRED)
include(GoogleTest)
add_executable(sluice_cann_tests test/device.cc test/strictness_test.cc)
cann_compile(sluice_cann_tests -O0)
target_compile_definitions(sluice_cann_tests PRIVATE STAND_IN_ROOT="${SLUICE_CANN_ROOT}")
target_link_libraries(sluice_cann_tests PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(sluice_cann_tests sluice_cann)
gtest_discover_tests(sluice_cann_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
