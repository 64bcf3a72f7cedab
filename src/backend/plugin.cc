#include "backend/plugin.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/host.h"
#include "base/text.h"
#include "sluice/error.h"

namespace sluice {

const Plugin& open_plugin(const std::string& name) {
  const std::filesystem::path file = beside_engine(concat("libsluice_", name, ".so"));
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
