cmake_minimum_required(VERSION 3.25)
project(octavo_example LANGUAGES CXX)

find_package(octavo 0.1 REQUIRED)

add_executable(linear linear.cpp)
target_link_libraries(linear PRIVATE octavo::octavo)
