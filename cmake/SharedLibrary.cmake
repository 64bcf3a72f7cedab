# libsluice and what `find_package(sluice)` needs.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(sluice SHARED)
add_library(sluice::sluice ALIAS sluice)
target_link_libraries(sluice PRIVATE sluice_core)
add_dependencies(sluice sluice_worker)
target_compile_features(sluice PUBLIC cxx_std_20)
target_include_directories(sluice PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(sluice PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/sluice)
write_basic_package_version_file(sluiceConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS sluice EXPORT sluice)
install(TARGETS sluice_worker RUNTIME DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT sluice NAMESPACE sluice:: FILE sluiceConfig.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/sluiceConfigVersion.cmake DESTINATION ${package_dir})
