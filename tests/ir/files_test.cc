#include <sys/stat.h>
#include <sys/syscall.h>

#include <fstream>
#include <thread>

#include "absl/strings/str_replace.h"
#include "ir/internal/formats/formats.h"
#include "ir/src/formats/stored_tensor.h"
#include "ir/src/support/zip.h"
#include "runtime/src/check/random.h"
#include "tests/support/file_support.h"
#include "tests/support/process_support.h"

namespace graphopt::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::MatchesRegex;

// No two stretches of it are alike.
std::string Filler(size_t size) {
  std::string bytes(size, '\0');
  for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(i * 0x9e3779b97f4a7c15 >> 56);
  return bytes;
}

// Of the mapping that holds `address`.
int64_t ResidentKiB(const void* address) {
  std::ifstream maps("/proc/self/smaps");
  bool found = false;
  for (std::string line; std::getline(maps, line);) {
    void* start = nullptr;
    void* end = nullptr;
    if (std::sscanf(line.c_str(), "%p-%p ", &start, &end) == 2) {
      found = start <= address && address < end;
    }
    if (found && line.starts_with("Rss:")) return std::stoll(line.substr(4));
  }
  throw std::runtime_error("the address is not mapped");
}

class MappedFiles : public FolderTest {
 protected:
  static constexpr int64_t kSize = 4 * kLeastMappedBytes;

  Tensor SaveAndLoad() const {
    Must(SaveTensors({{"w", Bytes(Filler(kSize)).AsTensor({DType::kU8, {kSize}})}}, Path("w")));
    return Must(LoadTensors(Path("w"))).at("w");
  }
};

TEST_F(MappedFiles, AreNotResidentAfterLoadingCheckingOrWriting) {
  if (!fs::exists("/proc/self/pagemap")) GTEST_SKIP() << "this kernel has no pagemap";
  constexpr int64_t kQuarterKiB = kSize / 4 / 1024;
  const Tensor tensor = SaveAndLoad();
  EXPECT_LT(ResidentKiB(tensor.data()), kQuarterKiB);
  Must(WriteFiles({{Path("zip"), EncodeZip({{"w", tensor}})}}));
  EXPECT_LT(ResidentKiB(tensor.data()), kQuarterKiB);

  const Bytes member = Must(Must(ZipArchive::Open(Must(MapFile(Path("zip"))))).Read("w"));
  EXPECT_LT(ResidentKiB(member.data()), kQuarterKiB);
  EXPECT_TRUE(member.view() == Filler(kSize));
  EXPECT_GE(ResidentKiB(member.data()), kSize / 1024);
}

TEST_F(MappedFiles, PassIntoAGraphFileWithoutStayingResident) {
  if (!fs::exists("/proc/self/pagemap")) GTEST_SKIP() << "this kernel has no pagemap";
  const Tensor tensor = SaveAndLoad();
  Graph graph = Parse(Cat("graph(w: ", tensor.type(), " = buffer(\"w\")) { return w }"));
  Must(graph.SetData(0, tensor));
  for (const char* name : {"m.pb", "m.graph"}) {
    Must(SaveGraph(graph, Path(name)));
    EXPECT_LT(ResidentKiB(tensor.data()), kSize / 4 / 1024) << name;
    EXPECT_TRUE(BytesOf(Must(LoadGraph(Path(name))).inputs()[0].data) == Filler(kSize)) << name;
  }
  EXPECT_THAT(Must(EncodeProto(graph)),
              ::testing::Contains(::testing::Property(&Bytes::data, Bytes(tensor).data())));
}

TEST_F(MappedFiles, KeepACallersWritesInTheTensorAndOutOfTheFile) {
  Tensor tensor = SaveAndLoad();
  const int64_t old = tensor.GetInt(kSize / 2);
  tensor.SetInt(kSize / 2, old ^ 1);
  Must(SaveTensors({{"w", tensor}}, Path("copy")));
  EXPECT_EQ(tensor.GetInt(kSize / 2), old ^ 1);
  EXPECT_EQ(Must(LoadTensors(Path("copy"))).at("w").GetInt(kSize / 2), old ^ 1);
  EXPECT_EQ(Must(LoadTensors(Path("w"))).at("w").GetInt(kSize / 2), old);
}

TEST_F(MappedFiles, MayBeReplacedByWhatWasLoadedFromThem) {
  const Tensor tensor = SaveAndLoad();
  Must(SaveTensors({{"a longer name", tensor}}, Path("w")));
  EXPECT_TRUE(BytesOf(tensor) == BytesOf(Must(LoadTensors(Path("w"))).at("a longer name")));
  EXPECT_TRUE(BytesOf(tensor) == Filler(kSize));
}

TEST_F(MappedFiles, MayBePipes) {
  ASSERT_EQ(::mkfifo(Path("pipe").c_str(), 0600), 0);
  const std::string bytes = Filler(kLeastMappedBytes);
  const std::jthread writer([&] { EXPECT_TRUE(WriteFiles({{Path("pipe"), {bytes, "!"}}}).ok()); });
  EXPECT_TRUE(Must(MapFile(Path("pipe"))).view() == bytes + "!");
}

TEST(BytesOnDisk, KeepTheirContentsWithoutStayingResident) {
  if (!fs::exists("/proc/self/pagemap")) GTEST_SKIP() << "this kernel has no pagemap";
  const std::string pattern = Filler(kLeastMappedBytes);
  const Bytes bytes = Must(Bytes::OnDisk(pattern.size()));
  pattern.copy(bytes.data(), bytes.size());
  PageReleaser({bytes}).Used(bytes.view());
  EXPECT_EQ(ResidentKiB(bytes.data()), 0);
  EXPECT_TRUE(bytes.view() == pattern);
  EXPECT_THAT(Message(Bytes::OnDisk(size_t{1} << 60)), HasSubstr("No space"));
}

// A store to a mapping that the disk has no blocks for would be a SIGBUS.
TEST(BytesOnDisk, AreRefusedAtOnceWhereTheyDoNotFit) {
  constexpr size_t kSize = 129 << 20;
  EXPECT_THAT(Message(WithLimit(RLIMIT_FSIZE, kSize - 1, [] { return Bytes::OnDisk(kSize); })),
              HasSubstr(Cat("cannot keep ", kSize, " bytes in ")));
  const Bytes in_memory = Must(WithLimit(RLIMIT_FSIZE, 0, [] { return Bytes::Allocate(kSize); }));
  in_memory.data()[kSize - 1] = 'z';
  EXPECT_EQ(in_memory.view().back(), 'z');
}

class Outputs : public FolderTest {};

TEST_F(Outputs, GoThroughALinkEvenToAFileThatIsNotThereYet) {
  fs::create_symlink("file", Path("link"));
  for (const char* text : {"first", "second"}) {
    Must(WriteFiles({{Path("link"), {text}}}));
    EXPECT_TRUE(fs::is_symlink(Path("link")));
    EXPECT_EQ(Must(ReadFile(Path("file"))), text);
  }
  fs::create_symlink("loop", Path("loop"));
  EXPECT_THAT(Message(WriteFiles({{Path("loop"), {"text"}}})), HasSubstr("symbolic links"));
  EXPECT_THAT(Names(), ElementsAre("file", "link", "loop"));
}

TEST_F(Outputs, KeepTheOwnerAndPermissionsOfWhatTheyReplace) {
  Must(WriteFiles({{Path("file"), {"old"}}}));
  if (::chown(Path("file").c_str(), 123, 456) != 0) GTEST_SKIP() << "only root gives files away";
  ASSERT_EQ(::chmod(Path("file").c_str(), 0640), 0);
  Must(WriteFiles({{Path("file"), {"new"}}}));
  struct stat status{};
  ASSERT_EQ(::stat(Path("file").c_str(), &status), 0);
  EXPECT_THAT((std::array{status.st_uid, status.st_gid, status.st_mode & ALLPERMS}),
              ElementsAre(123, 456, 0640));
}

TEST(Zip, AlignsMembersAndReadsThemInPlace) {
  const std::vector<ZipMember> members = {
      {"größe", Filler(3)}, {"empty", ""}, {"a/b", Filler(1 << 16)}, {"c", Filler(200'001)}};
  const Bytes archive = Joined(EncodeZip(members));
  const ZipArchive zip = Must(ZipArchive::Open(archive));
  EXPECT_THAT(zip.Names(), ElementsAre("größe", "empty", "a/b", "c"));
  for (const auto& [name, bytes] : members) {
    const Bytes read = Must(zip.Read(name));
    EXPECT_TRUE(read.view() == bytes.view()) << name;
    EXPECT_LT(static_cast<size_t>(read.data() - archive.data()), archive.size());
    EXPECT_EQ((read.data() - archive.data()) % 64, 0);
  }
}

TEST(Zip, NeverGivesAChangedMember) {
  const std::string contents = Filler(100);
  const std::string archive = Joined(EncodeZip({{"member", contents}}));
  size_t refused = 0;
  for (size_t i = 0; i < archive.size(); ++i) {
    std::string damaged = archive;
    damaged[i] ^= 0x10;
    const absl::StatusOr<ZipArchive> zip = ZipArchive::Open(damaged);
    const absl::StatusOr<Bytes> read = zip.ok() ? zip->Read("member") : zip.status();
    EXPECT_TRUE(!read.ok() || read->view() == contents) << i;
    refused += read.ok() ? 0 : 1;
  }
  EXPECT_GT(refused, contents.size());
}

void ExpectGathers(const Bytes& storage, DType dtype, const StridedView& layout, int64_t step = 1) {
  const Tensor tensor = Must(TensorFromStorage(storage, dtype, layout));
  const int size = SizeBytes(dtype);
  ASSERT_EQ(reinterpret_cast<uintptr_t>(tensor.data()) % size, 0);
  const std::string_view got = BytesOf(tensor);
  for (int64_t i = tensor.numel() - 1; i >= 0; i -= step) {
    ASSERT_EQ(got.substr(i * size, size), storage.view().substr(layout.SourceIndex(i) * size, size))
        << ToString(dtype) << ToString(layout.shape) << ToString(layout.strides) << " at " << i;
  }
}

TEST(StoredTensors, AgreeWithTheirLayoutsElementByElement) {
  Random random(1);
  const Bytes storage = Filler(1 << 18);
  for (int trial = 0; trial < 200; ++trial) {
    StridedView layout{{}, {}, random.Between(0, 5)};
    for (int64_t rank = random.Between(0, 4); rank > 0; --rank) {
      layout.shape.push_back(random.Between(1, 16));
      layout.strides.push_back(random.Between(0, 2) == 0 ? 1 : random.Between(0, 300));
    }
    const DType dtype = std::array{DType::kU8, DType::kBF16, DType::kF32, DType::kI64}[trial % 4];
    ExpectGathers(storage.Part(trial % 3, storage.size() - 2), dtype, layout);
  }
}

TEST(StoredTensors, AreGatheredInBandsWhenLarge) {
  const Bytes storage = Must(Bytes::OnDisk(80 << 20));
  const std::string pattern = Filler(1'000'003);
  for (size_t i = 0; i < storage.size(); i += pattern.size()) {
    pattern.copy(storage.data() + i, storage.size() - i);
  }
  ExpectGathers(storage, DType::kI64, {{3001, 3203}, {1, 3001}, 7}, 997);
}

TEST(StoredTensors, ShareADenseStorageAndStayWithinIt) {
  const Bytes storage = Filler(64);
  const Tensor tensor = Must(TensorFromStorage(storage, DType::kF32, {{2, 3}, {3, 1}, 10}));
  EXPECT_EQ(BytesOf(tensor).data(), storage.data() + 40);
  for (const StridedView& layout : std::vector<StridedView>{
           {{2, 3}, {3, 1}, 11}, {{2}, {-1}, 1}, {{2}, {1}, -1}, {{3}, {INT64_MAX}}, {{2}, {}}}) {
    EXPECT_THAT(Message(TensorFromStorage(storage, DType::kF32, layout)), HasSubstr("too few"));
  }
  EXPECT_THAT(Message(TensorFromStorage(storage, DType::kBool, {{64}, {1}})),
              HasSubstr("other than 0 and 1"));
}

class WeightsFile : public FolderTest {
 protected:
  static Graph Model(double value) {
    Graph graph = Parse(R"(
      graph(a: f32[64] = parameter("a"), tied: f32[64] = parameter("b"),
            __metadata__: i8[3] = buffer("c"), absent: f32[1] = buffer("d")) {
        return add(a, tied)
      }
      metadata "key" "value")");
    const Tensor shared({DType::kF32, {64}}, std::vector<double>(64, value));
    Must(graph.SetData(0, shared));
    Must(graph.SetData(1, shared));
    Must(graph.SetData(2, Tensor({DType::kI8, {3}}, {1, 2, 3})));
    return graph;
  }

  std::vector<FileContents> Encode(const Graph& graph, const std::string& name) const {
    return Must(EncodeGraph(graph, Path(name), /*max_inline_bytes=*/514));
  }
  // Gives the weights file.
  fs::path Save(const Graph& graph, const std::string& name) const {
    const std::vector<FileContents> files = Encode(graph, name);
    Must(WriteFiles(files));
    return files[0].path;
  }
  std::string Load(const std::string& name) const {
    return StoredText(Must(LoadGraph(Path(name))));
  }
};

TEST_F(WeightsFile, LosesNothingAndHoldsTiedWeightsOnce) {
  for (const std::string name : {"m.pb", "m.graph"}) {
    const fs::path weights = Save(Model(1), name);
    EXPECT_THAT(weights.filename().string(), MatchesRegex(name + R"(\.[0-9a-f]{8}\.safetensors)"));
    EXPECT_EQ(Must(LoadTensors(weights)).size(), 2);
    EXPECT_EQ(Load(name), StoredText(Model(1)));
    const Graph graph = Must(LoadGraph(Path(name)));
    EXPECT_EQ(graph.inputs()[0].data.data(), graph.inputs()[1].data.data());
  }
}

TEST_F(WeightsFile, IsNotUsedForWeightsThatFit) {
  const std::vector<FileContents> files = Must(EncodeGraph(Model(1), Path("m.graph"), 515));
  ASSERT_EQ(files.size(), 1);
  Must(WriteFiles(files));
  EXPECT_EQ(Must(ReadFile(Path("m.graph"))), StoredText(Model(1)));
}

TEST_F(WeightsFile, LeavesTheOldGraphWholeUntilTheNewOneIs) {
  Save(Model(1), "m.pb");
  const std::vector<FileContents> files = Encode(Model(2), "m.pb");
  Must(WriteFiles({files[0]}));
  EXPECT_EQ(Load("m.pb"), StoredText(Model(1)));
  Must(WriteFiles({files[1]}));
  EXPECT_EQ(Load("m.pb"), StoredText(Model(2)));
  EXPECT_THAT(Names(), ElementsAre("m.pb", files[0].path.filename().string()));
}

TEST_F(WeightsFile, SurvivesSavingOverItsOwnGraphAndGoesWhenUnused) {
  const fs::path weights = Save(Model(1), "m.pb");
  EXPECT_EQ(Save(Must(LoadGraph(Path("m.pb"))), "m.pb"), weights);
  EXPECT_EQ(Load("m.pb"), StoredText(Model(1)));
  Must(SaveGraph(Model(1), Path("m.pb")));
  EXPECT_THAT(Names(), ElementsAre("m.pb"));
}

TEST_F(WeightsFile, IsNotRemovedFromUnderAnotherGraph) {
  Save(Model(1), "m.pb");
  fs::copy_file(Path("m.pb"), Path("copy.pb"));
  Save(Model(2), "copy.pb");
  fs::rename(Path("m.pb"), Path("moved.pb"));
  Save(Model(3), "m.pb");
  Save(Model(4), "m.pb");
  EXPECT_EQ(Load("moved.pb"), StoredText(Model(1)));
}

TEST_F(WeightsFile, StaysForACopyOfItsGraph) {
  fs::create_directory(Path("other"));
  for (const std::string name : {"m.pb", "m.graph", "a \"b\".graph"}) {
    for (const std::string& copy : {"copy of " + name, name + ".bak", "other/" + name}) {
      const fs::path weights = Save(Model(1), name);
      if (copy.starts_with("other/")) {
        fs::create_hard_link(Path(name), Path(copy));
      } else {
        fs::copy_file(Path(name), Path(copy));
      }
      Save(Model(2), name);
      fs::rename(Path(copy), Path(name));
      EXPECT_EQ(Load(name), StoredText(Model(1))) << copy;
      Save(Model(2), name);
      EXPECT_FALSE(fs::exists(weights)) << copy;
    }
  }
}

TEST_F(WeightsFile, IsAsPrivateAsTheGraphThatItReplaces) {
  Must(SaveGraph(Model(1), Path("m.pb")));
  fs::permissions(Path("m.pb"), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::status(Save(Model(1), "m.pb")).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(WeightsFile, IsNotLeftBehindByAFailure) {
  std::vector<FileContents> files = Encode(Model(1), "m.pb");
  files.push_back({Path("no folder/report"), {"{}"}});
  EXPECT_THAT(Message(WriteFiles(files)), HasSubstr("No such file"));
  EXPECT_THAT(Names(), ::testing::IsEmpty());
}

TEST_F(WeightsFile, LiesBesideTheFileThatALinkNames) {
  fs::create_directory(Path("real"));
  Save(Model(1), "real/m.pb");
  fs::create_symlink("real/m.pb", Path("link.pb"));
  Save(Model(2), "link.pb");
  EXPECT_EQ(Load("link.pb"), StoredText(Model(2)));
  EXPECT_EQ(Load("real/m.pb"), StoredText(Model(2)));
}

TEST_F(WeightsFile, IsNeverWrittenThroughALink) {
  fs::create_directory(Path("in"));
  Must(WriteFiles({{Path("outside"), {"mine"}}}));
  fs::create_symlink(Path("outside"), Encode(Model(1), "in/m.pb")[0].path);
  Save(Model(1), "in/m.pb");
  EXPECT_EQ(Must(ReadFile(Path("outside"))), "mine");
  EXPECT_EQ(Load("in/m.pb"), StoredText(Model(1)));
}

TEST_F(WeightsFile, IsNeverRemovedFromAnotherFolder) {
  fs::create_directory(Path("in"));
  const fs::path outside = Save(Model(1), "m.graph");
  const std::string name = outside.filename();
  for (const std::string& path : {"../" + name, outside.string()}) {
    const std::string text = absl::StrReplaceAll(Must(ReadFile(Path("m.graph"))), {{name, path}});
    Must(WriteFiles({{Path("in/m.graph"), {text}}, {Path("in/" + name), {"a namesake"}}}));
    Must(SaveGraph(Model(2), Path("in/m.graph")));
    EXPECT_TRUE(fs::exists(outside));
    EXPECT_TRUE(fs::exists(Path("in/" + name)));
  }
}

// A kill runs no more code, so it leaves the folder as it is at one of the system calls.
TEST_F(WeightsFile, AndItsGraphAreBothOldOrBothNewAtEverySystemCall) {
  for (const std::string name : {"m.pb", "m.graph"}) {
    for (const auto& [was_detached, detaches] :
         {std::pair(true, true), {true, false}, {false, true}}) {
      const auto save = [&](double value, bool detached) {
        return WriteFiles(Must(EncodeGraph(Model(value), Path(name), detached ? 0 : INT32_MAX)));
      };
      Must(save(1, was_detached));
      std::vector<std::string> seen;
      TraceSystemCalls([&, detached = detaches] { return save(2, detached).ok(); },
                       [&](uint64_t) {
                         if (std::string text = Load(name); seen.empty() || text != seen.back())
                           seen.push_back(std::move(text));
                       });
      EXPECT_THAT(seen, ElementsAre(StoredText(Model(1)), StoredText(Model(2))));
    }
  }
}

// What a power cut leaves depends on this order.
TEST_F(WeightsFile, AndItsGraphReachTheDiskOneChangeAtATime) {
  const fs::path old_weights = Save(Model(1), "m.pb");
  const std::vector<FileContents> files = Encode(Model(2), "m.pb");
  const std::string new_graph = Joined(files[1].pieces);
  std::vector<std::string> events;
  const auto note = [&](bool happened, const char* event) {
    if (happened && std::ranges::count(events, event) == 0) events.emplace_back(event);
  };
  TraceSystemCalls([&] { return WriteFiles(files).ok(); },
                   [&](uint64_t call) {
                     note(fs::exists(files[0].path), "new weights");
                     note(Must(ReadFile(Path("m.pb"))) == new_graph, "new graph");
                     note(!fs::exists(old_weights), "no old weights");
                     if (call == SYS_fsync) events.emplace_back("sync");
                   });
  EXPECT_THAT(events, ElementsAre("sync", "sync", "new weights", "sync", "new graph", "sync",
                                  "no old weights"));
}

TEST_F(WeightsFile, AndItsGraphStayOldWhenEitherFindsTheDiskFull) {
  Save(Model(1), "m.graph");
  const std::set<std::string> before = Names();
  const std::vector<FileContents> files = Encode(Model(2), "m.graph");
  // The new files are as long as the old ones.
  const std::array sizes = {Joined(files[0].pieces).size(), fs::file_size(Path("m.graph"))};
  ASSERT_LT(sizes[0], sizes[1]);
  for (const size_t i : {0, 1}) {
    const FileContents& file = files[i];
    const absl::Status status =
        WithLimit(RLIMIT_FSIZE, sizes[i] - 1, [&] { return WriteFiles(files); });
    EXPECT_THAT(Message(status), HasSubstr(Cat("cannot write ", file.path.string(), ": ")));
    EXPECT_EQ(Names(), before);
    EXPECT_EQ(Load("m.graph"), StoredText(Model(1)));
  }
}

TEST_F(WeightsFile, MustBeThereAndBeTheRightOne) {
  const fs::path weights = Save(Model(1), "m.pb");
  fs::rename(Save(Model(2), "other.pb"), weights);
  EXPECT_THAT(Message(LoadGraph(Path("m.pb"))), HasSubstr("belongs to another graph"));
  fs::remove(weights);
  EXPECT_THAT(
      Message(LoadGraph(Path("m.pb"))),
      HasSubstr(Cat("the weights file '", weights.filename().string(), "': it is missing")));
}

TEST_F(WeightsFile, RefusesEditsThatLeaveItsFolderOrItsInputs) {
  const std::string weights = Save(Model(1), "m.graph").filename();
  const auto error = [&](const std::string& from, const std::string& to) {
    const std::string text = absl::StrReplaceAll(Must(ReadFile(Path("m.graph"))), {{from, to}});
    Must(WriteFiles({{Path("edited.graph"), {text}}}));
    return Message(LoadGraph(Path("edited.graph")));
  };
  EXPECT_THAT(error(weights, Path(weights)), HasSubstr("expected the bare name"));
  EXPECT_THAT(error(weights, "../" + weights), HasSubstr("expected the bare name"));
  EXPECT_THAT(error("__metadata__:", "renamed:"), HasSubstr("no input '__metadata__'"));
  EXPECT_THAT(error("i8[3]", "u8[3]"), HasSubstr("is u8[3] but its data is i8[3]"));
}

}  // namespace
}  // namespace graphopt::test
