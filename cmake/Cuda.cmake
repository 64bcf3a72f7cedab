# nvcc spends seconds on the headers of every file, so kernels are compiled in two units: the first
# source, which is the GEMM, and the rest. Sets `result` to those files, which end in `suffix`.
function(sluice_kernel_units result suffix first)
  list(JOIN ARGN "\"\n#include \"" rest)
  file(CONFIGURE OUTPUT gemm.${suffix} CONTENT "#include \"${first}\"  // NOLINT\n")
  file(CONFIGURE OUTPUT kernels.${suffix} CONTENT "// NOLINTBEGIN\n#include \"${rest}\"\n// NOLINTEND\n")
  set(folder ${CMAKE_CURRENT_BINARY_DIR})
  set(${result} ${folder}/gemm.${suffix} ${folder}/kernels.${suffix} PARENT_SCOPE)
endfunction()

# Turns the CUDA back end on if there is an nvcc that can build it.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
set(nvcc_is_recent OFF)
if(CMAKE_CUDA_COMPILER AND NOT SLUICE_SANITIZE)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
  if(nvcc_version MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.4)
    set(nvcc_is_recent ON)
  endif()
endif()
option(SLUICE_CUDA "Build the CUDA back end" ${nvcc_is_recent})
if(NOT SLUICE_CUDA)
  return()
endif()

# Hopper has its own code. Every other GPU from sm_80 on runs the sm_80 code, or compiles its PTX.
set(SLUICE_CUDA_CODE
  -gencode=arch=compute_90a,code=sm_90a
  -gencode=arch=compute_80,code=sm_80
  -gencode=arch=compute_80,code=compute_80
  CACHE STRING "nvcc's -gencode options")
set(SLUICE_NVCC_FLAGS --expt-relaxed-constexpr ${SLUICE_CUDA_CODE} -Xptxas=--warn-on-spills)
if(SLUICE_WERROR)
  list(APPEND SLUICE_NVCC_FLAGS -Werror=all-warnings -Xptxas=--warning-as-error)
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
# CMake learnt this flag only in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)
