#pragma once

#include <filesystem>
#include <string_view>

namespace sluice {

// Writes the whole file, or throws Error and leaves what was there. Follows symbolic links.
void replace_file(const std::filesystem::path& file, std::string_view content);

}  // namespace sluice
