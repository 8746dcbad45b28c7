#include "ir/src/formats/zip.h"

#include <zip.h>

#include <array>

#include "absl/cleanup/cleanup.h"

namespace graphopt {

void ZipArchive::Closer::operator()(zip* archive) const { zip_discard(archive); }

absl::StatusOr<ZipArchive> ZipArchive::Open(std::string_view bytes) {
  zip_error_t error;
  zip_error_init(&error);
  const absl::Cleanup free_error = [&] { zip_error_fini(&error); };
  ZipArchive opened;
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), 0, &error);
  if (source != nullptr) opened.archive_.reset(zip_open_from_source(source, ZIP_RDONLY, &error));
  if (opened.archive_) return opened;
  zip_source_free(source);
  if (!bytes.starts_with("PK")) return Invalid("not a zip archive, as a .pt2 file is");
  return Invalid("the archive is truncated or damaged (", zip_error_strerror(&error), ")");
}

std::vector<std::string> ZipArchive::Names() const {
  std::vector<std::string> names;
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
    if (const char* name = zip_get_name(archive_.get(), i, 0)) names.emplace_back(name);
  }
  return names;
}

absl::StatusOr<std::string> ZipArchive::Read(const std::string& name) const {
  zip_file_t* file = zip_fopen(archive_.get(), name.c_str(), 0);
  if (file == nullptr) return Invalid(name, ": ", zip_strerror(archive_.get()));
  const absl::Cleanup close = [&] { zip_fclose(file); };
  // The size that the archive declares is not trusted.
  std::string bytes;
  std::array<char, 1 << 16> chunk;
  while (const zip_int64_t count = zip_fread(file, chunk.data(), chunk.size())) {
    if (count < 0) return Invalid(name, " is damaged: ", zip_file_strerror(file));
    bytes.append(chunk.data(), count);
  }
  return bytes;
}

}  // namespace graphopt
