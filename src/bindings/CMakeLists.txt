# `make wheel` asks for the stable ABI, so that one wheel serves every Python. The part of nanobind
# that depends on the version then comes from the package nanobind-backend.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

if(SKBUILD_SABI_COMPONENT)
  nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
    module.cc moe.cc)
else()
  nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS module.cc moe.cc)
  # nanobind's own sources are not for clang-tidy.
  set_target_properties(nanobind-static PROPERTIES EXPORT_COMPILE_COMMANDS OFF
    UNITY_BUILD ${SLUICE_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
endif()
sluice_compile_together(_core)
target_link_libraries(_core PRIVATE sluice_core sluice_warnings)
add_dependencies(_core sluice_worker)
foreach(plugin sluice_cuda sluice_ascend_kernels)
  if(TARGET ${plugin})
    add_dependencies(_core ${plugin})
  endif()
endforeach()

add_custom_command(TARGET _core POST_BUILD BYPRODUCTS _core.pyi
  COMMAND Python::Interpreter -m nanobind.stubgen -q -i $<TARGET_FILE_DIR:_core> -m _core -o _core.pyi)

# Installed only when the component is named, so that a C++ install holds nothing of Python.
install(TARGETS _core LIBRARY DESTINATION sluice COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION sluice
  COMPONENT python EXCLUDE_FROM_ALL)
