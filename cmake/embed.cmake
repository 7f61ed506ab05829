# Compiles data/FOLDER/NAME.json into the table of src/base/embedded.h, so that an installed
# command or wheel needs no data folder.
function(embed_data target)
  file(GLOB paths CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/data/*/*.json")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  set(rows "")
  foreach(path IN LISTS paths)
    string(REGEX MATCH "([^/]+)/([^/]+)\\.json$" ending "${path}")
    set(names "\"${CMAKE_MATCH_1}\", \"${CMAKE_MATCH_2}\"")
    # Characters, since C limits the length of a string literal.
    file(READ "${path}" hex HEX)
    string(REGEX REPLACE "(..)" "'\\\\x\\1'," characters "${hex}")
    file(SIZE "${path}" size)
    string(APPEND rows "    {${names}, (const char[]){${characters}0}, ${size}},\n")
  endforeach()
  set(source "${PROJECT_BINARY_DIR}/embedded_files.c")
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT
       "#include \"base/embedded.h\"\n\nconst rt_embedded rt_embedded_files[] = {\n@rows@    {0}};\n")
  target_sources(${target} PRIVATE "${source}")
endfunction()

embed_data(core)
