find_package(doctest CONFIG REQUIRED)

# Test code is compiled without optimisation: it spends its time in the libraries.
add_compile_options(-O0)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(pipefit_test_support STATIC)
pipefit_sources(pipefit_test_support ${support})
target_include_directories(pipefit_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
# Under Clang, doctest would name tests by line, and the files of a folder would collide.
target_compile_definitions(pipefit_test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS DOCTEST_COUNTER=__COUNTER__
                           PRIVATE PIPEFIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                   PIPEFIT_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_link_libraries(pipefit_test_support PUBLIC doctest::doctest pipefit::pipefit fmt::fmt
                                                  nlohmann_json::nlohmann_json TBB::tbb PkgConfig::SQLITE
                                                  PkgConfig::ZSTD ZLIB::ZLIB)

# One program for each part of src/, with the same folders inside it.
file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
list(REMOVE_ITEM folders bench checks fuzz support)
foreach(folder IN LISTS folders)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources OR (folder STREQUAL "runtime" AND NOT PIPEFIT_RUNTIME))
    continue()
  endif()
  add_executable(test_${folder})
  pipefit_sources(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE pipefit_test_support)
  if(folder STREQUAL "runtime")
    target_link_libraries(test_${folder} PRIVATE pipefit::runtime onnxruntime::onnxruntime)
  endif()
  add_test(NAME ${folder} COMMAND test_${folder})
  # UCX, which Open MPI loads, would otherwise hook mmap, as the sanitizers do.
  set_tests_properties(${folder} PROPERTIES TIMEOUT 300 ENVIRONMENT UCX_MEM_EVENTS=no)
endforeach()

add_test(NAME sample COMMAND pipefit plan ${PROJECT_SOURCE_DIR}/data/sample.onnx --dim batch=4 --dim sequence=256
                             --devices 4 --memory 1GiB)
set_tests_properties(sample PROPERTIES PASS_REGULAR_EXPRESSION "Fits on 4 devices")

add_subdirectory(released EXCLUDE_FROM_ALL)
