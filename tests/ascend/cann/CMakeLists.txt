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
file(MAKE_DIRECTORY ${toolkit}/opp/vendors)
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
)
cann_compile(cann_core -O1 -ftree-vectorize -fopenmp-simd -march=native)
set_target_properties(cann_core PROPERTIES
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${toolkit}/lib64)
target_link_libraries(cann_core PRIVATE Threads::Threads)
target_link_options(cann_core PUBLIC LINKER:-z,nodelete)

add_library(cann_runtime OBJECT runtime/acl.cc runtime/descriptors.cc runtime/hccl.cc)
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
add_library(cann_vendor OBJECT vendor/fused_moe.cc vendor/sequence.cc)
if(SLUICE_SANITIZE)
  set(operator_flags -O0)
else()
  set(operator_flags -O1)
endif()
cann_compile(cann_runtime -O0)
cann_compile(cann_stock ${operator_flags} -DSTAND_IN_PACKAGE="")
cann_compile(cann_vendor ${operator_flags} -DSTAND_IN_PACKAGE="vendor.")

# Links <folder>/lib<name>.so, which exports only the names that match the further arguments.
function(cann_library target name folder objects)
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: ${ARGN}; local: *; };\n")
  add_library(${target} SHARED $<TARGET_OBJECTS:${objects}>)
  target_link_libraries(${target} PRIVATE cann_core)
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder} LINK_DEPENDS ${exports})
  add_dependencies(sluice_cann ${target})
endfunction()

cann_library(cann_acl ascendcl ${toolkit}/lib64 cann_runtime aclrt* aclInit aclGetRecentErrMsg)
cann_library(cann_nnopbase nnopbase ${toolkit}/lib64 cann_runtime aclCreate* aclDestroy*)
cann_library(cann_hccl hccl ${toolkit}/lib64 cann_runtime Hccl*)
cann_library(cann_opapi opapi ${toolkit}/lib64 cann_stock aclnn*)

# vllm-ascend's package as it is built for A2 and A5, and as it is built for A3.
set(api _cann_ops_custom/vendors/custom_transformer/op_api)
set(plain ${SLUICE_CANN_ROOT}/vllm_ascend/${api})
set(fused ${SLUICE_CANN_ROOT}/vllm_ascend_a3/${api})
cann_library(cann_plain_package cust_opapi ${plain}/lib cann_vendor aclnnCausal* aclnnRecurrent*)
cann_library(cann_fused_package cust_opapi ${fused}/lib cann_vendor aclnn*)
foreach(header ${plain}/include/aclnnop/aclnn_sequence.h ${fused}/include/aclnnop/aclnn_sequence.h
    ${fused}/include/aclnnop/aclnn_fused_moe.h)
  cmake_path(GET header FILENAME name)
  configure_file(vendor/include/${name} ${header} COPYONLY)
endforeach()

find_package(GTest CONFIG REQUIRED)
include(GoogleTest)
add_executable(sluice_cann_tests test/device.cc test/strictness_test.cc)
cann_compile(sluice_cann_tests -O0)
target_compile_definitions(sluice_cann_tests PRIVATE STAND_IN_ROOT="${SLUICE_CANN_ROOT}")
target_link_libraries(sluice_cann_tests PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(sluice_cann_tests sluice_cann)
gtest_discover_tests(sluice_cann_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
