#include "ir/src/support/zip.h"

#include <zip.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace graphopt {
namespace {

// Deflate's best case is a match of 258 bytes in two bits.
constexpr uint64_t kGreatestCompression = 1032;

}  // namespace

// libzip reads through this, which releases the pages behind it and shows where it has read: it has
// no call that gives a member's offset.
class ZipArchive::Source {
 public:
  explicit Source(Bytes bytes) : bytes_(std::move(bytes)) { zip_error_init(&error_); }

  const Bytes& bytes() const { return bytes_; }
  size_t position() const { return position_; }

  static zip_int64_t Serve(void* self, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    Source& source = *static_cast<Source*>(self);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_READ: return source.Read(static_cast<char*>(data), size);
      case ZIP_SOURCE_SEEK: return source.Seek(data, size);
      case ZIP_SOURCE_TELL: return source.position_;
      case ZIP_SOURCE_STAT: return source.Describe(*static_cast<zip_stat_t*>(data));
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&source.error_, data, size);
      default: return 0;  // open, close and free
    }
  }

 private:
  zip_int64_t Read(char* into, size_t size) {
    const std::string_view part = bytes_.view().substr(position_, size);
    part.copy(into, part.size());
    releaser_.Used(part);
    position_ += part.size();
    return std::ssize(part);
  }

  zip_int64_t Seek(void* request, size_t size) {
    const zip_int64_t position =
        zip_source_seek_compute_offset(position_, bytes_.size(), request, size, &error_);
    if (position < 0) return -1;
    position_ = position;
    return 0;
  }

  zip_int64_t Describe(zip_stat_t& stat) const {
    zip_stat_init(&stat);
    stat.size = bytes_.size();
    stat.valid = ZIP_STAT_SIZE;
    return sizeof stat;
  }

  Bytes bytes_;
  PageReleaser releaser_{{bytes_}};
  size_t position_ = 0;
  zip_error_t error_;
};

absl::StatusOr<ZipArchive> ZipArchive::Open(Bytes bytes) {
  const bool looks_like_zip = bytes.view().starts_with("PK");
  zip_error_t error;
  zip_error_init(&error);
  const absl::Cleanup free_error = [&] { zip_error_fini(&error); };
  ZipArchive opened;
  opened.source_ = std::make_shared<Source>(std::move(bytes));
  zip_source_t* source = zip_source_function_create(Source::Serve, opened.source_.get(), &error);
  if (zip_t* archive = source ? zip_open_from_source(source, ZIP_RDONLY, &error) : nullptr) {
    opened.archive_.reset(archive, [kept = opened.source_](zip_t* open) { zip_discard(open); });
    return opened;
  }
  zip_source_free(source);
  if (zip_error_code_zip(&error) == ZIP_ER_MEMORY)
    return absl::ResourceExhaustedError("there is not enough memory to open the archive");
  if (!looks_like_zip) return Invalid("not a zip archive, as a .pt2 file is");
  return Invalid("the archive is truncated or damaged (", zip_error_strerror(&error), ")");
}

std::vector<std::string> ZipArchive::Names() const {
  std::vector<std::string> names;
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
    if (const char* name = zip_get_name(archive_.get(), i, 0)) names.emplace_back(name);
  }
  return names;
}

bool ZipArchive::Has(const std::string& name) const {
  return zip_name_locate(archive_.get(), name.c_str(), 0) >= 0;
}

uint64_t ZipArchive::SizeOf(const std::string& name) const {
  zip_stat_t stat;
  return zip_stat(archive_.get(), name.c_str(), 0, &stat) == 0 ? stat.size : 0;
}

absl::Status ZipArchive::Charge(UnpackingBudget& budget) const {
  for (const std::string& name : Names()) GO_RETURN_IF_ERROR(At(budget.Spend(SizeOf(name)), name));
  return absl::OkStatus();
}

absl::StatusOr<Bytes> ZipArchive::Read(const std::string& name) const {
  zip_stat_t stat;
  zip_file_t* file = zip_stat(archive_.get(), name.c_str(), 0, &stat) == 0
                         ? zip_fopen_index(archive_.get(), stat.index, 0)
                         : nullptr;
  if (file == nullptr) return Invalid(name, ": ", zip_strerror(archive_.get()));
  const absl::Cleanup close = [&] { zip_fclose(file); };
  const auto wrong_size = [&] { return Invalid(name, " is damaged: its size is wrong"); };

  const bool stored = stat.comp_method == ZIP_CM_STORE;
  const size_t archive_size = source_->bytes().size();
  if (stat.size / (stored ? 1 : kGreatestCompression) > std::min(stat.comp_size, archive_size)) {
    return wrong_size();
  }
  GO_ASSIGN_OR_RETURN(Bytes inflated, At(Bytes::Allocate(stored ? 0 : stat.size), name));
  PageReleaser releaser({inflated});
  // libzip checks the CRC when a read reaches the end.
  size_t size = 0;
  size_t end = 0;
  std::array<char, 1 << 16> chunk;
  while (const zip_int64_t count = zip_fread(file, chunk.data(), chunk.size())) {
    if (count < 0) return Invalid(name, " is damaged: ", zip_file_strerror(file));
    if (size + count > stat.size) return wrong_size();
    if (!stored) {
      std::memcpy(inflated.data() + size, chunk.data(), count);
      releaser.Used(inflated.view().substr(size, count));
    }
    size += count;
    end = source_->position();
  }
  if (size != stat.size) return wrong_size();
  if (!stored) return inflated;
  // The source has just given libzip the member's last byte, unless libzip reads ahead.
  const size_t tail = size % chunk.size() == 0 ? std::min(size, chunk.size()) : size % chunk.size();
  if (end < size ||
      source_->bytes().view().substr(end - tail, tail) != std::string_view(chunk.data(), tail)) {
    return Internal("cannot tell where libzip read ", name);
  }
  return source_->bytes().Part(end - size, size);
}

}  // namespace graphopt
