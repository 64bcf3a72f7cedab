add_library(sluice_headers INTERFACE)
target_include_directories(sluice_headers INTERFACE ${PROJECT_SOURCE_DIR}/include .)
target_include_directories(sluice_headers SYSTEM INTERFACE ${SLUICE_JSON_INCLUDE_DIR})
target_compile_definitions(sluice_headers INTERFACE SLUICE_VERSION="${PROJECT_VERSION}")
# Fusing is left to the code: the compiler would fuse a loop's body and its tail differently.
target_compile_options(sluice_headers INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)

# In each list, a folder uses only those above it. First, what runs per weight or per step.
add_library(sluice_objects OBJECT
  base/affinity.cc
  base/dtype.cc
  base/files.cc
  base/hadamard.cc
  base/host.cc
  base/int4.cc
  base/scaling.cc
  base/text.cc
  base/thread_pool.cc
  checkpoint/random_tensors.cc
  checkpoint/stored_rows.cc
  checkpoint/weight.cc
  comm/board.cc
  comm/messages.cc
  comm/rendezvous.cc
  comm/shared_memory.cc
  moe/exchange.cc
  moe/traffic.cc
  backend/cpu/attention.cc
  backend/cpu/cpu_backend.cc
  backend/cpu/experts.cc
  backend/cpu/gated_delta.cc
  backend/cpu/isa.cc
  backend/cpu/linear.cc
  backend/cpu/memory.cc
  backend/cpu/packing.cc
  backend/cpu/rates.cc
  backend/cpu/router.cc
  backend/cpu/row_table.cc
  backend/cpu/sampler.cc
  model/decoder.cc
  cache/page_tree.cc
  cache/prefix_cache.cc
  cache/snapshots.cc
  engine/draft_budget.cc
  engine/drafter.cc
  engine/engine.cc
  engine/forks.cc
  engine/orders.cc
  engine/outputs.cc
  engine/readout.cc
  engine/requests.cc
  engine/runner.cc
  engine/scheduler.cc
  engine/step_loop.cc
  engine/stream.cc
)
# The rest describes, plans and checks, and gains nothing from a slower build.
add_library(sluice_cold_objects OBJECT
  spec/device.cc
  spec/dispatch.cc
  spec/model_spec.cc
  checkpoint/checkpoint.cc
  checkpoint/config_overrides.cc
  checkpoint/generation_config.cc
  checkpoint/json_file.cc
  checkpoint/matrix_formats.cc
  checkpoint/model_config.cc
  checkpoint/model_tensors.cc
  checkpoint/model_weights.cc
  checkpoint/module_patterns.cc
  checkpoint/quantization.cc
  checkpoint/rope_config.cc
  checkpoint/safetensors.cc
  checkpoint/stored_tensors.cc
  checkpoint/tensor_names.cc
  checkpoint/zeroed_shards.cc
  plan/balance.cc
  plan/exchange.cc
  plan/hccl.cc
  plan/placement_file.cc
  plan/plan.cc
  plan/precision.cc
  plan/sizing.cc
  plan/speculation.cc
  plan/stored_sizes.cc
  plan/support.cc
  comm/mpi_library.cc
  comm/mpi_transport.cc
  backend/ascend/arguments.cc
  backend/ascend/ascend_backend.cc
  backend/ascend/attention.cc
  backend/ascend/communicator.cc
  backend/ascend/context.cc
  backend/ascend/delta_tables.cc
  backend/ascend/detection.cc
  backend/ascend/exchange.cc
  backend/ascend/experts.cc
  backend/ascend/gated_delta.cc
  backend/ascend/libraries.cc
  backend/ascend/linear.cc
  backend/ascend/packages.cc
  backend/ascend/packing.cc
  backend/ascend/rates.cc
  backend/ascend/router.cc
  backend/ascend/row_ops.cc
  backend/ascend/sampler.cc
  backend/ascend/stream.cc
  backend/ascend/tensor.cc
  convert/draft_folder.cc
  convert/export.cc
  convert/quantize.cc
  convert/shard_writer.cc
  backend/devices.cc
  backend/plugin.cc
  backend/reference/math.cc
  backend/reference/mixers.cc
  backend/reference/moe.cc
  backend/reference/reference_backend.cc
  backend/reference/sampler.cc
  engine/launcher.cc
  engine/rank_group.cc
  engine/stall_watch.cc
  engine/workers.cc
  operator/moe_group.cc
  operator/moe_operator.cc
  operator/views.cc
  diagnostics/benchmark.cc
  diagnostics/draft_logits.cc
  diagnostics/moe_benchmark.cc
  diagnostics/moe_workload.cc
  diagnostics/op_cases.cc
  diagnostics/roofline.cc
  diagnostics/selftest.cc
  diagnostics/shapes.cc
  diagnostics/slow_link.cc
)
target_compile_options(sluice_cold_objects PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)

set(object_libraries sluice_objects sluice_cold_objects)
foreach(library IN LISTS object_libraries)
  target_link_libraries(${library} PRIVATE sluice_headers sluice_warnings)
  sluice_compile_together(${library})
endforeach()

sluice_add_cpu_kernels(portable 4)
list(APPEND object_libraries sluice_kernels_portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  sluice_add_cpu_kernels(avx2 8 ${avx2_flags})
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  sluice_add_cpu_kernels(avx512_vnni 16 ${avx512_flags})
  sluice_add_cpu_kernels(avx512 16 ${avx512_flags} -mavx512bf16)
  sluice_add_cpu_kernels(avx512_amx 16 ${avx512_flags} -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16)
  sluice_add_cpu_kernels(avx_vnni 8 ${avx2_flags} -mavxvnni)
  set(isas avx2 avx_vnni avx512_vnni avx512 avx512_amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  sluice_add_cpu_kernels(neon_dot 4 -march=armv8.2-a+dotprod)
  sluice_add_cpu_kernels(neon_i8mm 4 -march=armv8.2-a+dotprod+i8mm)
  set(isas neon_dot neon_i8mm)
endif()
list(TRANSFORM isas PREPEND sluice_kernels_)
list(APPEND object_libraries ${isas})

# The whole engine, for the shared library, the Python module and the tests. The order matters:
# of an inline function that several objects hold, the linker keeps the first copy, and that must
# be the one that needs the fewest instructions.
add_library(sluice_core INTERFACE)
target_link_libraries(sluice_core INTERFACE sluice_headers Threads::Threads ${CMAKE_DL_LIBS})
foreach(library IN LISTS object_libraries)
  target_sources(sluice_core INTERFACE $<TARGET_OBJECTS:${library}>)
endforeach()

# A rank of --ep-size. The engine looks for it beside itself.
add_executable(sluice_worker worker/main.cc)
target_link_libraries(sluice_worker PRIVATE sluice_core sluice_warnings)
set_target_properties(sluice_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS sluice_worker RUNTIME DESTINATION sluice COMPONENT python EXCLUDE_FROM_ALL)
