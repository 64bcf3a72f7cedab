// Installs the library, builds examples/cpp against it with find_package, and runs that.

#include <gtest/gtest.h>

#include <cstdlib>

#include "base/text.h"
#include "sluice/engine.h"
#include "support/files.h"
#include "support/tiny_model.h"

namespace sluice {
namespace {

TEST(Install, TheExampleBuildsAndAgreesWithTheEngine) {
  const test::ScratchFolder folder;
  test::write_checkpoint(folder, test::tiny_config());
  const auto succeeds = [&](const std::string& command) {
    return std::system(concat("cd ", folder.path(), " && ", command, " >output 2>&1").c_str()) == 0;
  };
  for (const char* command : {
           "'" SLUICE_CMAKE "' --install '" SLUICE_BINARY_DIR "' --prefix prefix",
           "'" SLUICE_CMAKE "' -S '" SLUICE_SOURCE_DIR "/examples/cpp' -B build"
           " -DCMAKE_PREFIX_PATH=\"$PWD/prefix\" -DCMAKE_CXX_COMPILER='" SLUICE_COMPILER "'"
           " -DCMAKE_CXX_FLAGS=" SLUICE_SANITIZER_FLAG,
           "'" SLUICE_CMAKE "' --build build",
           "build/generate . 5 6 7",
       }) {
    ASSERT_TRUE(succeeds(command)) << command << '\n' << folder.read("output");
  }

  Request request = {.prompt = {5, 6, 7}, .params = {}};
  request.params.temperature = 0;
  request.params.max_tokens = 16;
  const Output expected = Engine(folder.path()).generate({request})[0];
  EXPECT_EQ(folder.read("output"), join(expected.tokens, " ") + " \n");

  EXPECT_TRUE(succeeds("build/experts"));
  EXPECT_EQ(folder.read("output"), "96 -96\n48 -48\n");

  EXPECT_FALSE(succeeds("build/generate prefix 5"));
  EXPECT_EQ(folder.read("output"), "prefix has no config.json\n");
}

}  // namespace
}  // namespace sluice
