#include "backend/plugin.h"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "base/text.h"
#include "sluice/error.h"

namespace sluice {
namespace {

// The file that holds this code. dladdr would give a program's name only as it was typed.
std::filesystem::path engine_file() {
  const auto address = reinterpret_cast<uintptr_t>(&open_plugin);
  std::ifstream maps("/proc/self/maps");
  uintptr_t first = 0;
  uintptr_t end = 0;
  char dash = 0;
  for (std::string rest; maps >> std::hex >> first >> dash >> end && std::getline(maps, rest);) {
    if (first <= address && address < end) return rest.substr(rest.find('/'));
  }
  return {};
}

}  // namespace

const Plugin& open_plugin(const std::string& name) {
  const std::filesystem::path file =
      engine_file().replace_filename(concat("libsluice_", name, ".so"));
  if (!std::filesystem::exists(file)) {
    throw DeviceError(concat("this build has no ", name, " back end (", file.string(),
                             " is missing); build again with its compiler on the PATH"));
  }
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto* plugin =
      static_cast<const Plugin*>(library != nullptr ? dlsym(library, "sluice_plugin") : nullptr);
  if (plugin == nullptr) throw DeviceError(dlerror());
  if (std::string_view(plugin->version) != SLUICE_VERSION) {
    throw DeviceError(
        concat(file.string(), " is of sluice ", plugin->version, ", not " SLUICE_VERSION));
  }
  return *plugin;
}

}  // namespace sluice
