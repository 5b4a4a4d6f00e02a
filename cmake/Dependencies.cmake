# Finds the system's libraries. Sets ANEGRAD_DEPENDENCY_INCLUDES, ANEGRAD_DEPENDENCY_LIBRARIES and, if one
# is absent, ANEGRAD_DEPENDENCY_ERROR. It is installed too: a program that links the static library needs them.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
set(ANEGRAD_DEPENDENCY_INCLUDES "")
set(ANEGRAD_DEPENDENCY_LIBRARIES Threads::Threads m ${CMAKE_DL_LIBS})
set(ANEGRAD_DEPENDENCY_ERROR "")

macro(anegrad_require id header library apt_package brew_package)
  find_path(ANEGRAD_${id}_INCLUDE_DIR ${header} PATH_SUFFIXES ${library})
  # The library beside the header comes first: Apple's SDK has a stub of an old PCRE2, with no header.
  find_library(ANEGRAD_${id}_LIBRARY ${library} HINTS "${ANEGRAD_${id}_INCLUDE_DIR}/../lib")
  if(NOT ANEGRAD_${id}_INCLUDE_DIR OR NOT ANEGRAD_${id}_LIBRARY)
    string(APPEND ANEGRAD_DEPENDENCY_ERROR
           "anegrad needs ${library}: apt install ${apt_package}, or brew install ${brew_package}\n")
  endif()
  list(APPEND ANEGRAD_DEPENDENCY_INCLUDES ${ANEGRAD_${id}_INCLUDE_DIR})
  list(APPEND ANEGRAD_DEPENDENCY_LIBRARIES ${ANEGRAD_${id}_LIBRARY})
endmacro()

anegrad_require(CJSON cjson/cJSON.h cjson libcjson-dev cjson)
anegrad_require(PCRE2 pcre2.h pcre2-8 libpcre2-dev pcre2)
anegrad_require(UTF8PROC utf8proc.h utf8proc libutf8proc-dev utf8proc)
anegrad_require(CSV csv.h csv libcsv-dev libcsv)
if(APPLE)
  # macOS brings zlib and iconv. On Linux, iconv is part of the C library.
  list(APPEND ANEGRAD_DEPENDENCY_LIBRARIES "-framework Accelerate" z iconv)
else()
  anegrad_require(ZLIB zlib.h z zlib1g-dev zlib)
  anegrad_require(CBLAS cblas.h openblas libopenblas-dev openblas)
endif()
