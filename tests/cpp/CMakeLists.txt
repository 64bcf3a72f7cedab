find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# The AVX-512 tiles with their two dot products spelled out, so that any CPU can run them.
sluice_add_cpu_kernels(wide 16 -Wno-psabi -O1)

add_library(sluice_test_options INTERFACE)
target_include_directories(sluice_test_options INTERFACE .)
target_link_libraries(sluice_test_options INTERFACE sluice_headers sluice_warnings GTest::gmock)
# The tests only call the engine, and compile much faster unoptimised.
target_compile_options(sluice_test_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-O0>)

add_library(sluice_test_support OBJECT
  support/files.cc
  support/kernel_sets.cc
  support/tiny_model.cc
  support/toy_rank.cc
)
target_link_libraries(sluice_test_support PUBLIC sluice_test_options)
sluice_compile_together(sluice_test_support)

function(sluice_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE
    sluice_core sluice_test_support sluice_kernels_wide GTest::gmock_main)
  sluice_compile_together(${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  gtest_discover_tests(${name} NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
endfunction()

sluice_add_test(sluice_tests
  big_machine_test.cc
  checkpoint_test.cc
  delta_rule_test.cc
  engine_test.cc
  exchange_plan_test.cc
  formats_test.cc
  gguf_test.cc
  host_test.cc
  install_test.cc
  int8_test.cc
  layers_test.cc
  numbers_test.cc
  ops_test.cc
  placement_test.cc
  plan_test.cc
  prefix_cache_test.cc
  same_bits_test.cc
  sampler_test.cc
  scheduler_ranks_test.cc
  scheduler_test.cc
  speculation_test.cc
  sha256_test.cc
  text_test.cc
  thread_pool_test.cc
  wire_test.cc
)
add_dependencies(sluice_tests sluice)
if(SLUICE_SANITIZE)
  set(sanitizer_flag -fsanitize=${SLUICE_SANITIZE})
endif()
target_compile_definitions(sluice_tests PRIVATE
  SLUICE_CMAKE="${CMAKE_COMMAND}"
  SLUICE_COMPILER="${CMAKE_CXX_COMPILER}"
  SLUICE_SANITIZER_FLAG="${sanitizer_flag}"
  SLUICE_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
  SLUICE_BINARY_DIR="${PROJECT_BINARY_DIR}")

# On its own, since it replaces the allocator.
sluice_add_test(sluice_allocation_tests allocation_test.cc)
target_link_options(sluice_allocation_tests PRIVATE LINKER:--wrap=aligned_alloc)

sluice_add_test(sluice_rank_tests exchange_test.cc ranks_test.cc serving_test.cc
  stall_watchdog_test.cc threads_test.cc)
add_dependencies(sluice_rank_tests sluice_worker)

add_executable(sluice_draft_logits draft_logits.cc)
target_link_libraries(sluice_draft_logits PRIVATE sluice_core sluice_warnings)
set_target_properties(sluice_draft_logits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(SLUICE_SANITIZE STREQUAL thread)
  add_executable(sluice_race_tests exchange_test.cc threads_test.cc support/tiny_model.cc)
  target_link_libraries(sluice_race_tests PRIVATE sluice_core sluice_test_options GTest::gmock_main)
  # Older runtimes fail to start where the kernel randomises addresses widely.
  add_test(NAME ThreadSanitizer COMMAND setarch -R $<TARGET_FILE:sluice_race_tests>)
endif()
