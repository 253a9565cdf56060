set(PIPEFIT_GENERATED ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${PIPEFIT_GENERATED})

# Adds sources to a target. The sources of one folder compile as one unit, so that the large
# headers of the dependencies are parsed once.
function(pipefit_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${PIPEFIT_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${PIPEFIT_GENERATED})
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:fmt::fmt>)
endfunction()

# src/a/b.proto is included as "a/b.pb.h".
function(pipefit_compile_schemas target folder)
  file(GLOB_RECURSE schemas CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src ${folder}/*.proto)
  foreach(schema IN LISTS schemas)
    string(REGEX REPLACE "\\.proto$" ".pb" stem ${PIPEFIT_GENERATED}/${schema})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc --cpp_out=${PIPEFIT_GENERATED} -I ${PROJECT_SOURCE_DIR}/src ${schema}
      DEPENDS ${PROJECT_SOURCE_DIR}/src/${schema})
    target_sources(${target} PRIVATE ${stem}.cc)
    set_source_files_properties(${stem}.cc PROPERTIES COMPILE_OPTIONS -w)
  endforeach()
endfunction()

# The text of each file becomes a string literal, included as "<prefix>/NAME.inc".
function(pipefit_embed prefix)
  foreach(asset IN LISTS ARGN)
    cmake_path(GET asset FILENAME name)
    file(READ ${asset} text)
    file(CONFIGURE OUTPUT ${PIPEFIT_GENERATED}/${prefix}/${name}.inc CONTENT "R\"asset(@text@)asset\"\n" @ONLY)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${asset})
  endforeach()
endfunction()

# The texts of a folder's files become a list of string literals, included as "<folder>.inc".
function(pipefit_embed_folder folder)
  file(GLOB files CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../${folder}/*)
  pipefit_embed(${folder} ${files})
  list(TRANSFORM files REPLACE ".*/(.+)" "#include \"${folder}/\\1.inc\"\n")
  list(JOIN files ",\n" includes)
  file(CONFIGURE OUTPUT ${PIPEFIT_GENERATED}/${folder}.inc CONTENT "@includes@" @ONLY)
endfunction()

# The library pipefit_<name>, from everything under src/<name>. The other arguments are its dependencies.
function(pipefit_part name)
  string(MAKE_C_IDENTIFIER pipefit_${name} target)
  set(folder ${PROJECT_SOURCE_DIR}/src/${name})
  add_library(${target} STATIC)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  pipefit_sources(${target} ${sources})
  pipefit_compile_schemas(${target} ${folder})
  file(GLOB assets CONFIGURE_DEPENDS ${folder}/*/assets/*)
  pipefit_embed(assets ${assets})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${target} ${ARGN})
  set_property(GLOBAL APPEND PROPERTY PIPEFIT_PARTS ${target})
endfunction()

# The targets pipefit::<name> that other projects link. Each brings `libraries`, wherever its functions now live.
function(pipefit_exports libraries)
  foreach(name IN LISTS ARGN)
    add_library(pipefit_${name}_interface INTERFACE)
    add_library(pipefit::${name} ALIAS pipefit_${name}_interface)
    set_target_properties(pipefit_${name}_interface PROPERTIES EXPORT_NAME ${name})
    target_link_libraries(pipefit_${name}_interface INTERFACE ${libraries})
    set_property(GLOBAL APPEND PROPERTY PIPEFIT_PARTS pipefit_${name}_interface)
  endforeach()
endfunction()
