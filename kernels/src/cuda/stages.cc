#include "kernels/internal/cuda/stages.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ir/internal/support/status.h"
#include "kernels/internal/cuda/generator.h"

namespace graphopt::cuda {
namespace {

// Four runs take half the launches of two, for half as many searches again.
constexpr int kMergeWays = 4;
// Elements for each thread, over which the cost of its search or its barriers is spread.
constexpr int kLanes = 8;
// Neighbouring threads that write a row, so that their stores coalesce.
constexpr int64_t kLeastRowThreads = 32;
// Of a position, a key, and a scan's running total.
constexpr int kWideBytes = 8;

// A dense [rows, columns] tensor, as a kernel's source reaches it.
struct Matrix {
  std::string pointer;
  DType dtype;
  int64_t rows;
  int64_t columns;

  int64_t numel() const { return rows * columns; }
  int64_t size_bytes() const { return numel() * SizeBytes(dtype); }
};

class Stager {
 public:
  explicit Stager(const Routine& routine) : routine_(routine) {}

  Stages Run() {
    const int64_t rows = routine_.rows;
    const int64_t columns = routine_.columns;
    const Matrix self = Given(0, routine_.dtype, rows, columns);
    switch (routine_.kind) {
      case Routine::Kind::kArgsort: Sort(self, Given(1, DType::kI64, rows, columns)); break;
      case Routine::Kind::kScan: Scan(self, Given(1, self.dtype, rows, columns)); break;
      case Routine::Kind::kPut: Put(); break;
    }
    return std::move(stages_);
  }

 private:
  static Matrix Given(int buffer, DType dtype, int64_t rows, int64_t columns) {
    return {Cat("static_cast<", TypeName(dtype), "*>(args.at[", buffer, "])"), dtype, rows,
            columns};
  }

  // Of 8-byte elements.
  Matrix Scratch(DType dtype, int64_t rows, int64_t columns) {
    Matrix matrix = Given(routine_.num_buffers(), dtype, rows, columns);
    Append(matrix.pointer, " + ", stages_.scratch_bytes / kWideBytes);
    stages_.scratch_bytes += matrix.size_bytes();
    return matrix;
  }

  std::string_view Functor() const {
    constexpr std::array kNames = {"Second", "Add", "Mul", "Maximum", "Minimum"};
    return kNames[static_cast<size_t>(routine_.merge)];
  }

  // `opening` lacks the template's last argument, the number of blocks.
  void Launch(const std::string& opening, int64_t threads, const std::vector<Matrix>& arguments,
              Traffic traffic, bool shares_memory = false) {
    const int64_t blocks = std::min(CeilDiv(threads, kBlockThreads), kResidentBlocks);
    std::vector<std::string> pointers(arguments.size());
    std::ranges::transform(arguments, pointers.begin(), &Matrix::pointer);
    stages_.list.push_back({Cat(opening, ", ", blocks, ">(", Join(pointers), ")"), blocks,
                            shares_memory ? kBlockThreads * kWideBytes : 0, traffic});
  }

  void Sort(const Matrix& values, const Matrix& result) {
    const int first_run = PowerOfTwoAtLeast(values.columns, kBlockThreads);
    std::vector<int64_t> merged_runs;
    for (int64_t run = first_run; run < values.columns; run *= kMergeWays)
      merged_runs.push_back(run);
    // The two take turns, so that the last merge writes the result.
    Matrix order = result;
    Matrix spare = merged_runs.empty() ? result : Scratch(DType::kI64, values.rows, values.columns);
    if (merged_runs.size() % 2 == 1) std::swap(order, spare);

    const std::string shape =
        Cat(routine_.descending ? "true, " : "false, ", values.rows, ", ", values.columns, ", ");
    Launch(Cat("SortRuns<", shape, first_run), values.rows * RoundUp(values.columns, first_run),
           {values, order}, {values.size_bytes(), order.size_bytes()}, true);
    for (const int64_t run : merged_runs) {
      Launch(Cat("MergeRuns<", shape, run, ", ", kMergeWays), values.numel(),
             {values, order, spare},
             {values.size_bytes() + order.size_bytes(), order.size_bytes()});
      std::swap(order, spare);
    }
  }

  void Scan(const Matrix& values, const Matrix& result) {
    const int threads = PowerOfTwoAtLeast(CeilDiv(values.columns, kLanes), kBlockThreads);
    const int64_t pieces = CeilDiv(values.columns, int64_t{threads} * kLanes);
    const Matrix totals = Scratch(IsFloat(values.dtype) ? DType::kF64 : DType::kI64, values.rows,
                                  pieces > 1 ? pieces : 0);
    const auto launch = [&](std::string_view only_totals, Traffic traffic) {
      Launch(Cat("ScanPieces<", Functor(), ", ", only_totals, ", ", values.rows, ", ",
                 values.columns, ", ", threads, ", ", kLanes),
             values.rows * pieces * threads, {values, totals, result}, traffic, true);
    };
    if (pieces > 1) {
      launch("true", {values.size_bytes(), totals.size_bytes()});
      Scan(totals, totals);
    }
    launch("false",
           {values.size_bytes() + values.rows * (pieces - 1) * kWideBytes, result.size_bytes()});
  }

  void Put() {
    const int64_t updates = routine_.updates;
    const int64_t columns = routine_.columns;
    const Matrix index = Given(0, DType::kI64, 1, updates);
    const Matrix order = updates > 1 ? Scratch(DType::kI64, 1, updates) : index;
    Traffic traffic = LeastTraffic(routine_);
    if (updates > 1) {
      Sort(index, order);
      traffic.bytes_read += order.size_bytes();
    }
    const int64_t row_threads =
        std::min(columns, RoundUp(CeilDiv(columns, kLanes), kLeastRowThreads));
    Launch(Cat("PutRows<", Functor(), ", ", routine_.outer, ", ", routine_.rows, ", ", columns,
               ", ", updates, ", ", row_threads),
           updates * routine_.outer * row_threads,
           {index, Given(1, routine_.dtype, updates * routine_.outer, columns), order,
            Given(2, routine_.dtype, routine_.outer * routine_.rows, columns)},
           traffic);
  }

  const Routine& routine_;
  Stages stages_;
};

}  // namespace

Stages StagesOf(const Routine& routine) { return Stager(routine).Run(); }

std::string GenerateStage(std::string_view name, const Routine& routine, int stage) {
  return Cat("GO_KERNEL(", name, ", ", routine.num_buffers() + 2, ") {\n  ",
             StagesOf(routine).list[stage].call, ";\n}\n");
}

}  // namespace graphopt::cuda
