cmake_minimum_required(VERSION 4.4)
project(service CXX)

find_package(limitry 0.1 REQUIRED)
add_executable(service main.cpp)
target_link_libraries(service PRIVATE limitry::limitry)
