add_subdirectory(cann)
