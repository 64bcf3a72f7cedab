cmake_minimum_required(VERSION 3.22)
project(sluice_example LANGUAGES CXX)

find_package(sluice REQUIRED)
add_executable(generate generate.cc)
target_link_libraries(generate PRIVATE sluice::sluice)

find_package(Threads REQUIRED)
add_executable(experts experts.cc)
target_link_libraries(experts PRIVATE sluice::sluice Threads::Threads)
