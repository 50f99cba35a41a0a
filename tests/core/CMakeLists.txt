# Each *_test.cc is one GoogleTest program.
find_package(GTest REQUIRED)
file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE rdmap2p_core GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
