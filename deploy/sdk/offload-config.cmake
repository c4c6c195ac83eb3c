# find_package(offload) gives the target offload::offload.
if(NOT TARGET offload::offload)
  get_filename_component(_offload_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_offload_prefix "${_offload_here}/../../.." ABSOLUTE)
  add_library(offload::offload SHARED IMPORTED)
  set_target_properties(offload::offload PROPERTIES
    IMPORTED_LOCATION "${_offload_prefix}/lib/liboffload.so"
    IMPORTED_SONAME liboffload.so
    INTERFACE_INCLUDE_DIRECTORIES "${_offload_prefix}/include")
endif()
