// torch 2.6 and 2.7 put the program and two pickled dicts of tensors at the top of the archive.
// 2.8 moves them into folders, and from 2.9 each storage is a member that a JSON config describes.
#include "ir/src/formats/pt2/pt2_archive.h"

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "ir/internal/core/lineage.h"
#include "ir/internal/formats/formats.h"
#include "ir/src/formats/pt2/pickle.h"
#include "ir/src/formats/pt2/pt2_values.h"
#include "ir/src/formats/stored_tensor.h"
#include "ir/src/support/zip.h"

namespace graphopt {
namespace {

constexpr int kSchemaMajor = 8;

// For an archive and those inside it.
struct Budgets {
  UnpackingBudget members;
  UnpackingBudget tensors;
};

// A zip that PyTorch wrote, whose members lie in a root folder of any name.
class TorchZip {
 public:
  // `place` tells this archive's storages from those of others. It borrows the budgets.
  static absl::StatusOr<TorchZip> Open(const Bytes& bytes, std::string place, Budgets& budgets) {
    GO_ASSIGN_OR_RETURN(ZipArchive zip, ZipArchive::Open(bytes));
    GO_RETURN_IF_ERROR(zip.Charge(budgets.members));
    return TorchZip(std::move(zip), std::move(place), budgets);
  }

  Budgets& budgets() const { return *budgets_; }

  // Takes for the root the folder that holds `member`, and says whether there is one.
  bool FindRoot(std::string_view member) {
    for (const std::string& name : zip_.Names()) {
      if (name != member && !name.ends_with(Cat("/", member))) continue;
      root_ = name.substr(0, name.size() - member.size());
      return true;
    }
    return false;
  }

  // The files below the root.
  std::vector<std::string> Members() const {
    std::vector<std::string> members;
    for (const std::string& name : zip_.Names()) {
      if (name.starts_with(root_) && !name.ends_with('/'))
        members.push_back(name.substr(root_.size()));
    }
    return members;
  }

  std::string Place(std::string_view member) const { return Cat(place_, root_, member); }
  bool Has(std::string_view member) const { return zip_.Has(Cat(root_, member)); }
  absl::StatusOr<Bytes> Read(std::string_view member) const {
    return zip_.Read(Cat(root_, member));
  }

  absl::StatusOr<Json> ReadJson(std::string_view member, JsonDocument& document) const {
    if (zip_.SizeOf(Cat(root_, member)) > kMaxJsonBytes)
      return AboveLimit(Place(member), kMaxJsonBytes, "bytes of JSON");
    GO_ASSIGN_OR_RETURN(const Bytes text, Read(member));
    return At(ParseJson(text.view(), document), Place(member));
  }

  absl::Status CheckByteOrder() const {
    if (!Has("byteorder")) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(const Bytes order, Read("byteorder"));
    if (order.view() == "little") return absl::OkStatus();
    return Unimplemented("only little-endian weights are supported");
  }

  // Each storage is checked once, and tied weights are one tensor.
  absl::StatusOr<StoredWeight> ReadTensor(const std::string& member, DType dtype,
                                          const StridedView& layout) {
    if (!storages_.contains(member)) {
      GO_ASSIGN_OR_RETURN(Bytes bytes, Read(member));
      storages_[member].bytes = std::move(bytes);
    }
    Storage& storage = storages_[member];
    Tensor& tensor = storage.tensors[Cat(dtype, layout.shape, layout.strides, layout.offset)];
    if (!tensor) {
      const TensorType type{dtype, layout.shape};
      GO_RETURN_IF_ERROR(CheckStoredType(type));
      if (layout.FitsIn(storage.bytes.size() / SizeBytes(dtype)))
        GO_RETURN_IF_ERROR(budgets_->tensors.Spend(type.size_bytes()));
      GO_ASSIGN_OR_RETURN(tensor,
                          At(TensorFromStorage(storage.bytes, dtype, layout), Place(member)));
    }
    return StoredWeight{tensor, Place(member), tensor.numel() > 0 ? layout.offset : 0};
  }

 private:
  struct Storage {
    Bytes bytes;
    TensorMap tensors;  // by dtype and layout
  };

  TorchZip(ZipArchive zip, std::string place, Budgets& budgets)
      : zip_(std::move(zip)), place_(std::move(place)), budgets_(&budgets) {}

  ZipArchive zip_;
  std::string place_;
  Budgets* budgets_;
  std::string root_;
  std::map<std::string, Storage> storages_;
};

// The weights, or the constants, of a program.
class Weights {
 public:
  virtual ~Weights() = default;
  virtual bool Has(std::string_view target) const = 0;
  // Only for a target that it has.
  virtual absl::StatusOr<StoredWeight> Read(std::string_view target) = 0;
};

// A member that torch.save wrote: a nested zip with a pickle and its storages.
class PickledWeights final : public Weights {
 public:
  absl::Status Open(const TorchZip& outer, std::string_view member) {
    GO_ASSIGN_OR_RETURN(const Bytes bytes, outer.Read(member));
    if (bytes.size() == 0) return absl::OkStatus();
    return At(OpenNested(bytes, outer.Place(member), outer.budgets()), outer.Place(member));
  }

  bool Has(std::string_view target) const override { return tensors_.contains(target); }

  absl::StatusOr<StoredWeight> Read(std::string_view target) override {
    const PickledTensor& tensor = tensors_.find(target)->second;
    return zip_->ReadTensor("data/" + tensor.storage_key, tensor.dtype, tensor.layout);
  }

 private:
  absl::Status OpenNested(const Bytes& bytes, const std::string& place, Budgets& budgets) {
    GO_ASSIGN_OR_RETURN(TorchZip zip, TorchZip::Open(bytes, place + "/", budgets));
    zip_.emplace(std::move(zip));
    if (!zip_->FindRoot("data.pkl")) return Invalid("there is no data.pkl");
    GO_RETURN_IF_ERROR(zip_->CheckByteOrder());
    GO_ASSIGN_OR_RETURN(const Bytes pickle, zip_->Read("data.pkl"));
    GO_ASSIGN_OR_RETURN(tensors_, UnpickleTensors(pickle.view()));
    return absl::OkStatus();
  }

  std::optional<TorchZip> zip_;
  PickledTensors tensors_;
};

// A folder of storages with their config.
class ConfiguredWeights final : public Weights {
 public:
  ConfiguredWeights(TorchZip& zip, std::string folder) : zip_(zip), folder_(std::move(folder)) {}

  // Adds the members that it is made of to `own`.
  absl::Status Open(std::string_view config, std::set<std::string>& own) {
    GO_ASSIGN_OR_RETURN(const Json root, zip_.ReadJson(Cat(folder_, config), document_));
    GO_ASSIGN_OR_RETURN(const std::vector<Json> entries, root["config"].Items());
    own.insert(Cat(folder_, config));
    for (const Json& entry : entries) {
      entries_.emplace(entry.key(), entry);
      own.insert(Cat(folder_, entry["path_name"].String().value_or("")));
    }
    return absl::OkStatus();
  }

  bool Has(std::string_view target) const override { return entries_.contains(target); }

  absl::StatusOr<StoredWeight> Read(std::string_view target) override {
    const Json& entry = entries_.at(target);
    GO_ASSIGN_OR_RETURN(const std::string_view file, entry["path_name"].String());
    const std::string member = Cat(folder_, file);
    if (entry["use_pickle"].Bool().value_or(false)) {
      PickledWeights pickled;
      GO_RETURN_IF_ERROR(pickled.Open(zip_, member));
      if (!pickled.Has("")) return Invalid(zip_.Place(member), " holds no tensor");
      return pickled.Read("");
    }
    GO_ASSIGN_OR_RETURN(const RecordedTensor meta, ReadTensorMeta(target, entry["tensor_meta"]));
    GO_ASSIGN_OR_RETURN(StoredWeight weight, zip_.ReadTensor(member, meta.dtype, meta.layout));
    weight.requires_grad = entry["tensor_meta"]["requires_grad"].Bool().value_or(false);
    return weight;
  }

 private:
  TorchZip& zip_;
  const std::string folder_;
  JsonDocument document_;
  std::map<std::string_view, Json> entries_;
};

class Archive final : public Pt2Archive {
 public:
  explicit Archive(TorchZip zip) : zip_(std::move(zip)) {}

  absl::Status Open() {
    constexpr std::string_view kProgram = "models/model.json";
    constexpr std::string_view kFlatProgram = "serialized_exported_program.json";
    GO_RETURN_IF_ERROR(CheckArchiveVersion());
    if (zip_.FindRoot(kProgram)) {
      GO_RETURN_IF_ERROR(zip_.CheckByteOrder());
      GO_RETURN_IF_ERROR(OpenProgram(kProgram));
      GO_RETURN_IF_ERROR(OpenFolder("data/weights/", "model_weights_config.json"));
      return OpenFolder("data/constants/", "model_constants_config.json");
    }
    if (zip_.FindRoot(kFlatProgram)) {
      GO_RETURN_IF_ERROR(OpenProgram(kFlatProgram));
      GO_RETURN_IF_ERROR(OpenPickle("serialized_state_dict.pt"));
      return OpenPickle("serialized_constants.pt");
    }
    return Invalid(
        "no exported program in this archive is named 'model'; write one with torch.export.save");
  }

  Json program() const override { return program_; }

  absl::StatusOr<StoredWeight> ReadWeight(std::string_view target) const override {
    for (const std::unique_ptr<Weights>& weights : weights_) {
      if (weights->Has(target)) return weights->Read(target);
    }
    return Invalid("the archive has no data for it");
  }

  // The members get the paths that the newest layout has for them.
  absl::Status Keep(Lineage& lineage) const {
    GO_ASSIGN_OR_RETURN(lineage.program, zip_.Read(program_member_));
    constexpr std::string_view kOldExtras = "extra_files/";
    for (const std::string& member : zip_.Members()) {
      if (own_.contains(member)) continue;
      std::string path = member;
      if (member == "serialized_example_inputs.pt") path = "data/sample_inputs/model.pt";
      if (member.starts_with(kOldExtras)) path = "extra/" + member.substr(kOldExtras.size());
      GO_ASSIGN_OR_RETURN(lineage.files[path], zip_.Read(member));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CheckArchiveVersion() {
    constexpr std::string_view kMember = "archive_version";
    if (!zip_.FindRoot(kMember)) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(const Bytes version, zip_.Read(kMember));
    if (version.view() == "0") return absl::OkStatus();
    return Unimplemented("archive version ", version.view().substr(0, 20),
                         " is not supported, only 0");
  }

  absl::Status OpenProgram(std::string_view member) {
    own_.emplace(program_member_ = member);
    GO_ASSIGN_OR_RETURN(program_, zip_.ReadJson(member, document_));
    // The first archives have one number for a version.
    const Json version = program_["schema_version"];
    GO_ASSIGN_OR_RETURN(const int64_t major,
                        (version.Int().ok() ? version : version["major"]).Int());
    if (major == kSchemaMajor) return absl::OkStatus();
    return Unimplemented("export schema ", major, " is not supported, only ", kSchemaMajor,
                         major < kSchemaMajor ? "; the file is from an older version of PyTorch, "
                                                "so export it again with torch 2.6 or later"
                                              : "");
  }

  absl::Status OpenPickle(std::string_view member) {
    own_.emplace(member);
    auto weights = std::make_unique<PickledWeights>();
    GO_RETURN_IF_ERROR(weights->Open(zip_, member));
    weights_.push_back(std::move(weights));
    return absl::OkStatus();
  }

  absl::Status OpenFolder(const std::string& folder, std::string_view config) {
    if (zip_.Has(folder + "model.pt")) return OpenPickle(folder + "model.pt");
    auto weights = std::make_unique<ConfiguredWeights>(zip_, folder);
    GO_RETURN_IF_ERROR(weights->Open(config, own_));
    weights_.push_back(std::move(weights));
    return absl::OkStatus();
  }

  TorchZip zip_;
  JsonDocument document_;
  Json program_{nullptr};
  std::vector<std::unique_ptr<Weights>> weights_;
  std::string program_member_;
  // The members that a writer makes anew.
  std::set<std::string> own_ = {"archive_format", "archive_version", "byteorder",
                                "version",        ".data/version",   ".data/serialization_id"};
};

}  // namespace

absl::StatusOr<Graph> DecodePt2(const Bytes& bytes, std::shared_ptr<const OpTable> ops) {
  // A mask that is broadcast over batches and heads can be a few GiB.
  Budgets budgets{UnpackingBudget(bytes.size()), UnpackingBudget(bytes.size(), 4096)};
  GO_ASSIGN_OR_RETURN(TorchZip zip, TorchZip::Open(bytes, "", budgets));
  Archive archive(std::move(zip));
  GO_RETURN_IF_ERROR(archive.Open());
  GO_ASSIGN_OR_RETURN(Graph graph, ReadProgram(archive, std::move(ops)));
  GO_RETURN_IF_ERROR(archive.Keep(*EditLineage(graph)));
  return graph;
}

}  // namespace graphopt
