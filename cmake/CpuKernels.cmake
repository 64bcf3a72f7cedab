# Compiles src/backend/cpu/kernels into the object library sluice_kernels_<isa>, in the namespace
# sluice::cpu::<isa>, with `lanes` floats per vector. Further arguments are compiler flags.
function(sluice_add_cpu_kernels isa lanes)
  set(sources attention.cc encode.cc gated_delta.cc gemm.cc probes.cc rows.cc table.cc wire.cc)
  list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/src/backend/cpu/kernels/")
  add_library(sluice_kernels_${isa} OBJECT ${sources})
  target_link_libraries(sluice_kernels_${isa} PRIVATE sluice_headers sluice_warnings)
  target_compile_definitions(sluice_kernels_${isa} PRIVATE SLUICE_ISA=${isa} SLUICE_LANES=${lanes})
  target_compile_options(sluice_kernels_${isa} PRIVATE -fno-math-errno ${ARGN})
  sluice_compile_together(sluice_kernels_${isa})
endfunction()
