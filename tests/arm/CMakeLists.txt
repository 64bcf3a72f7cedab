# The tests of the CPU kernels alone, for another machine, with GoogleTest built from its source.
set(SLUICE_GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH "As Debian's googletest installs it")
add_library(sluice_googletest OBJECT
  ${SLUICE_GOOGLETEST_SOURCE}/googletest/src/gtest-all.cc
  ${SLUICE_GOOGLETEST_SOURCE}/googlemock/src/gmock-all.cc
  ${SLUICE_GOOGLETEST_SOURCE}/googlemock/src/gmock_main.cc
)
foreach(part googletest googlemock)
  target_include_directories(sluice_googletest SYSTEM
    PUBLIC ${SLUICE_GOOGLETEST_SOURCE}/${part}/include PRIVATE ${SLUICE_GOOGLETEST_SOURCE}/${part})
endforeach()
target_compile_options(sluice_googletest PUBLIC -O0)

set(sources delta_rule_test.cc formats_test.cc int8_test.cc ops_test.cc same_bits_test.cc
  sampler_test.cc wire_test.cc support/files.cc support/kernel_sets.cc support/tiny_model.cc)
list(TRANSFORM sources PREPEND ../cpp/)
add_executable(sluice_kernel_tests ${sources})
sluice_compile_together(sluice_kernel_tests)
target_include_directories(sluice_kernel_tests PRIVATE ../cpp)
target_link_libraries(sluice_kernel_tests PRIVATE sluice_core sluice_googletest sluice_warnings)

# Graviton 2 and Kunpeng 920 have the dot product but no i8mm, and must never meet it.
function(sluice_emulate cpu filter)
  add_test(NAME ${cpu} COMMAND sluice_kernel_tests --gtest_brief --gtest_filter=${filter})
  set_tests_properties(${cpu} PROPERTIES ENVIRONMENT QEMU_CPU=${cpu}
    FAIL_REGULAR_EXPRESSION "SKIPPED; 0 tests from")
endfunction()
set(slow SameBits.From*:SameBits.After*:SameBits.InThe*:SameBits.With*:SameBits.InAnyChunking*)
sluice_emulate(max "*/neon_i8mm:CpuOps.Match*/portable-${slow}")
sluice_emulate(neoverse-n1 "*/neon_dot-${slow}")
