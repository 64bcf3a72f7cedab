option(SLUICE_UNITY_BUILD "Compile each folder's sources as one unit, which is faster" ON)

# Most of a small file's compile time goes on the headers that it shares with its neighbours.
function(sluice_compile_together target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${SLUICE_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
