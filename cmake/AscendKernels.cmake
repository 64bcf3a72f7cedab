# sluice's own kernels for Ascend NPUs, built where CANN's compiler and its PTO headers are found:
# libsluice_ascend_a2.so, which A3 takes too, and libsluice_ascend_a5.so.
set(cann_home $ENV{ASCEND_HOME_PATH})
find_program(SLUICE_BISHENG bisheng HINTS ${cann_home} PATH_SUFFIXES bin compiler/ccec_compiler/bin)
find_path(SLUICE_PTO_INCLUDE_DIR pto/pto-inst.hpp HINTS ${cann_home} PATH_SUFFIXES include)
if(NOT SLUICE_BISHENG OR NOT SLUICE_PTO_INCLUDE_DIR)
  return()
endif()

set(folder ${PROJECT_SOURCE_DIR}/src/backend/ascend/kernels)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${folder}/*)
add_custom_target(sluice_ascend_kernels ALL)
set(chips a2 a5)
set(architectures dav-c220 dav-c310)
foreach(chip architecture IN ZIP_LISTS chips architectures)
  set(library ${PROJECT_BINARY_DIR}/libsluice_ascend_${chip}.so)
  # A toolkit may know only one of the chips. The back end runs without these, and its plan says so.
  add_custom_command(OUTPUT ${library}.tried BYPRODUCTS ${library} DEPENDS ${kernel_sources}
    COMMAND ${CMAKE_COMMAND} -E rm -f ${library}
    COMMAND ${SLUICE_BISHENG} -xcce -std=c++17 -O2 -fPIC -shared --cce-aicore-arch=${architecture}
      -mllvm -cce-aicore-stack-size=0x8000 -mllvm -cce-aicore-function-stack-size=0x8000
      -mllvm -cce-aicore-addr-transform -mllvm -cce-aicore-dcci-insert-for-scalar=false
      -I${PROJECT_SOURCE_DIR}/src -I${SLUICE_PTO_INCLUDE_DIR} ${folder}/library.cc -o ${library}
      -L${cann_home}/lib64 -lruntime
      || ${CMAKE_COMMAND} -E echo "warning: the kernels for Ascend ${chip} could not be built"
    COMMAND ${CMAKE_COMMAND} -E touch ${library}.tried
    COMMENT "Building sluice's kernels for Ascend ${chip}")
  target_sources(sluice_ascend_kernels PRIVATE ${library}.tried)
  install(FILES ${library} DESTINATION sluice COMPONENT python EXCLUDE_FROM_ALL OPTIONAL)
  if(NOT SKBUILD)
    include(GNUInstallDirs)
    install(FILES ${library} DESTINATION ${CMAKE_INSTALL_LIBDIR} OPTIONAL)
  endif()
endforeach()
