cmake_minimum_required(VERSION 3.18...3.30)
project(ranklink_native LANGUAGES CXX)

option(RANKLINK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(RANKLINK_EXTRA_SOURCES "" CACHE STRING "More files to compile into the module, by absolute path")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cpp)

# Only the headers are needed, since libibverbs is loaded at run time.
unset(HAS_VERBS CACHE)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(_ibv_query_gid_table infiniband/verbs.h HAS_VERBS)
if(HAS_VERBS)
  list(REMOVE_ITEM sources transport/verbs/absent.cpp)
else()
  list(FILTER sources EXCLUDE REGEX "^transport/verbs/")
  list(APPEND sources transport/verbs/absent.cpp)
endif()
list(APPEND sources ${RANKLINK_EXTRA_SOURCES})

nanobind_add_module(_native NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE .)
# Most of a build is spent on headers, and small calls gain from inlining across files. So the
# sources are compiled as two units, and even a file's private names must be unique.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  if(source MATCHES "^(binding|transport/verbs)/" OR source IN_LIST RANKLINK_EXTRA_SOURCES)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP outer)
  else()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP inner)
  endif()
endforeach()
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(RANKLINK_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitize} -g1 -fno-omit-frame-pointer)
  target_link_options(_native PRIVATE ${sanitize})
endif()

install(TARGETS _native LIBRARY DESTINATION ranklink)
# For clients in other languages.
install(DIRECTORY ../../protos/ranklink DESTINATION ranklink/protos)
