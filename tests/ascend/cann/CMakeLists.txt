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

function(cann_compile target)
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PRIVATE sluice_warnings)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# Builds <folder>/lib<name>.so. It stays loaded, as its threads and handles may outlive dlclose.
function(cann_library target name folder)
  add_library(${target} SHARED ${ARGN})
  cann_compile(${target})
  target_link_options(${target} PRIVATE LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_dependencies(sluice_cann ${target})
  if(NOT target STREQUAL cann_core)
    target_link_libraries(${target} PRIVATE cann_core)
  endif()
endfunction()

# All state and the heavy loops. It has no C name, so each of those is found in one library only.
cann_library(cann_core cann_stand_in ${toolkit}/lib64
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
set_target_properties(cann_core PROPERTIES CXX_VISIBILITY_PRESET default)
target_link_libraries(cann_core PRIVATE Threads::Threads)
target_compile_options(cann_core PRIVATE -O1 -ftree-vectorize -fopenmp-simd -march=native)

cann_library(cann_acl ascendcl ${toolkit}/lib64 runtime/acl.cc)
cann_library(cann_descriptors nnopbase ${toolkit}/lib64 runtime/descriptors.cc)
cann_library(cann_hccl hccl ${toolkit}/lib64 runtime/hccl.cc)
foreach(target cann_acl cann_descriptors cann_hccl)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

cann_library(cann_stock opapi ${toolkit}/lib64
  stock/attention.cc
  stock/dispatch_combine.cc
  stock/elementwise.cc
  stock/gated_delta.cc
  stock/indexing.cc
  stock/matmul.cc
  stock/routing.cc
  stock/rows.cc
)
target_compile_options(cann_stock PRIVATE -O1)
target_compile_definitions(cann_stock PRIVATE STAND_IN_PACKAGE="")

# vllm-ascend's package as it is built for A2 and A5, and as it is built for A3.
foreach(part sequence fused_moe)
  add_library(cann_${part} OBJECT vendor/${part}.cc)
  cann_compile(cann_${part})
  target_compile_options(cann_${part} PRIVATE -O1)
  target_compile_definitions(cann_${part} PRIVATE STAND_IN_PACKAGE="vendor.")
endforeach()

function(cann_vendor_package name)
  set(api ${SLUICE_CANN_ROOT}/${name}/_cann_ops_custom/vendors/custom_transformer/op_api)
  foreach(part IN LISTS ARGN)
    list(APPEND objects $<TARGET_OBJECTS:cann_${part}>)
    configure_file(vendor/include/aclnn_${part}.h ${api}/include/aclnnop/aclnn_${part}.h COPYONLY)
  endforeach()
  cann_library(cann_${name} cust_opapi ${api}/lib ${objects})
endfunction()
cann_vendor_package(vllm_ascend sequence)
cann_vendor_package(vllm_ascend_a3 sequence fused_moe)

find_package(GTest CONFIG REQUIRED)
include(GoogleTest)
add_executable(sluice_cann_tests test/device.cc test/strictness_test.cc)
cann_compile(sluice_cann_tests)
target_compile_options(sluice_cann_tests PRIVATE -O0)
target_compile_definitions(sluice_cann_tests PRIVATE STAND_IN_ROOT="${SLUICE_CANN_ROOT}")
target_link_libraries(sluice_cann_tests PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(sluice_cann_tests sluice_cann)
gtest_discover_tests(sluice_cann_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
