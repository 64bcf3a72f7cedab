# Sets SLUICE_JSON_INCLUDE_DIR. pip supplies nlohmann-json as a build requirement; a build without
# Python takes the system's.
if(Python_EXECUTABLE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import nlohmann_json; print(nlohmann_json.__path__[0])"
    OUTPUT_VARIABLE json_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(SLUICE_JSON_INCLUDE_DIR nlohmann/json.hpp HINTS "${json_package}/include" NO_CACHE)
if(NOT SLUICE_JSON_INCLUDE_DIR)
  message(FATAL_ERROR "nlohmann-json is missing. Install it: apt-get install nlohmann-json3-dev")
endif()
