add_library(sluice_headers INTERFACE)
target_include_directories(sluice_headers INTERFACE ${PROJECT_SOURCE_DIR}/include .)
target_include_directories(sluice_headers SYSTEM INTERFACE ${SLUICE_JSON_INCLUDE_DIR})
target_compile_definitions(sluice_headers INTERFACE SLUICE_VERSION="${PROJECT_VERSION}")
# Fusing is left to the code: the compiler would fuse a loop's body and its tail differently.
target_compile_options(sluice_headers INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)

set(folders base spec checkpoint checkpoint/gguf plan convert cache scheduler comm moe backend
  backend/cpu backend/reference backend/ascend model executor engine operator diagnostics)
list(TRANSFORM folders APPEND /*.cc)
file(GLOB sources CONFIGURE_DEPENDS ${folders})
add_library(sluice_objects OBJECT ${sources})
target_link_libraries(sluice_objects PRIVATE sluice_headers sluice_warnings)
sluice_compile_together(sluice_objects)
set(object_libraries sluice_objects)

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
