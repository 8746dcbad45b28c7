#include "ir/src/formats/pt2_archive.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "ir/src/formats/formats.h"
#include "ir/src/formats/pt2_values.h"
#include "ir/src/formats/zip.h"

namespace graphopt {
namespace {

constexpr int kSchemaMajor = 8;

absl::Status PickledWeights() {
  return Unimplemented(
      "saved by torch 2.8 or earlier, whose weights are pickled; "
      "save it again with torch 2.9 or later");
}

// The raw weights of one folder of the archive.
class WeightFolder {
 public:
  absl::Status Open(const ZipArchive& archive, const std::string& folder,
                    const std::string& config) {
    archive_ = &archive;
    folder_ = folder;
    GO_ASSIGN_OR_RETURN(const std::string text, archive.Read(folder + config));
    GO_ASSIGN_OR_RETURN(const Json root, ParseJson(text, document_));
    GO_ASSIGN_OR_RETURN(const std::vector<Json> entries, root["config"].Items());
    for (const Json& entry : entries) entries_.emplace(entry.key(), entry);
    return absl::OkStatus();
  }

  bool Has(std::string_view target) const { return entries_.contains(target); }

  // Gives the tensor, and sets `storage` to the name of its file.
  absl::StatusOr<Tensor> Read(std::string_view target, std::string& storage) const {
    const auto entry = entries_.find(target);
    if (entry == entries_.end()) return Invalid("the archive has no data for it");
    if (entry->second["use_pickle"].Bool().value_or(false)) {
      return Unimplemented(
          "it is pickled, as tensor subclasses are; only plain tensors are supported");
    }
    GO_ASSIGN_OR_RETURN(const RecordedTensor meta,
                        ReadTensorMeta(target, entry->second["tensor_meta"]));
    GO_ASSIGN_OR_RETURN(const std::string_view file, entry->second["path_name"].String());
    storage = Cat(folder_, file);
    GO_ASSIGN_OR_RETURN(const std::string bytes, archive_->Read(storage));
    const int size = SizeBytes(meta.dtype);
    const int64_t numel = meta.type().numel();
    if (!meta.layout.FitsIn(std::ssize(bytes) / size))
      return Invalid(storage, " is too short for ", meta.type());
    if (numel == 0) return Tensor(meta.type());
    if (meta.layout.IsDense()) {
      return TensorFromBytes(
          meta.type(), std::string_view(bytes).substr(meta.layout.offset * size, numel * size));
    }
    std::string gathered(numel * size, '\0');
    for (int64_t i = 0; i < numel; ++i) {
      std::memcpy(&gathered[i * size], &bytes[meta.layout.SourceIndex(i) * size], size);
    }
    return TensorFromBytes(meta.type(), gathered);
  }

 private:
  const ZipArchive* archive_ = nullptr;
  std::string folder_;
  rapidjson::Document document_;
  std::map<std::string_view, Json> entries_;
};

class RawArchive final : public Pt2Archive {
 public:
  absl::Status Open(const ZipArchive& archive) {
    // The root folder is named after the file as it was saved.
    constexpr std::string_view kModel = "/models/model.json";
    const std::vector<std::string> names = archive.Names();
    const auto find = [&](std::string_view end) {
      return std::ranges::find_if(names,
                                  [&](const std::string& name) { return name.ends_with(end); });
    };
    if (find("serialized_exported_program.json") != names.end() ||
        find("/data/weights/model.pt") != names.end()) {
      return PickledWeights();
    }
    const auto model = find(kModel);
    if (model == names.end())
      return Invalid("no exported program in this archive; write one with torch.export.save");
    const std::string root = model->substr(0, model->size() - kModel.size());
    GO_ASSIGN_OR_RETURN(const std::string text, archive.Read(*model));
    GO_ASSIGN_OR_RETURN(program_, At(ParseJson(text, document_), *model));
    GO_ASSIGN_OR_RETURN(const int64_t major, program_["schema_version"]["major"].Int());
    if (major != kSchemaMajor)
      return Unimplemented("export schema ", major, " is not supported, only ", kSchemaMajor);
    GO_RETURN_IF_ERROR(
        weights_.Open(archive, root + "/data/weights/", "model_weights_config.json"));
    GO_RETURN_IF_ERROR(
        constants_.Open(archive, root + "/data/constants/", "model_constants_config.json"));
    return absl::OkStatus();
  }

  Json program() const override { return program_; }

  absl::StatusOr<Tensor> ReadWeight(std::string_view target, std::string& storage) const override {
    return (weights_.Has(target) ? weights_ : constants_).Read(target, storage);
  }

 private:
  rapidjson::Document document_;
  Json program_{nullptr};
  WeightFolder weights_;
  WeightFolder constants_;
};

}  // namespace

absl::StatusOr<Graph> DecodePt2(std::string_view bytes, std::shared_ptr<const OpTable> ops) {
  GO_ASSIGN_OR_RETURN(const ZipArchive zip, ZipArchive::Open(bytes));
  RawArchive archive;
  GO_RETURN_IF_ERROR(archive.Open(zip));
  return ReadProgram(archive, std::move(ops));
}

}  // namespace graphopt
