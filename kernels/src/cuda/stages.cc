#include "kernels/internal/cuda/stages.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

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
  int buffer;
  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t offset = 0;

  int64_t numel() const { return rows * columns; }
  int64_t size_bytes() const { return numel() * SizeBytes(dtype); }
};

// Of a function in device/routines.cuh.
struct RoutineCall {
  std::string function;
  std::vector<Matrix> matrices;
  std::vector<int64_t> numbers;
  std::vector<int64_t> divisors;
};

class Stager {
 public:
  Stager(const Routine& routine, bool sizes_vary) : routine_(routine), sizes_vary_(sizes_vary) {}

  Launches Run() {
    const int64_t rows = routine_.rows;
    const int64_t columns = routine_.columns;
    const Matrix self{0, routine_.dtype, rows, columns};
    switch (routine_.kind) {
      case Routine::Kind::kArgsort: Sort(self, {1, DType::kI64, rows, columns}); break;
      case Routine::Kind::kScan: Scan(self, {1, self.dtype, rows, columns}); break;
      case Routine::Kind::kPut: Put(); break;
    }
    return std::move(launches_);
  }

 private:
  // Of 8-byte elements.
  Matrix Scratch(DType dtype, int64_t rows, int64_t columns) {
    const Matrix matrix{routine_.num_buffers(), dtype, rows, columns,
                        launches_.scratch_bytes / kWideBytes};
    launches_.scratch_bytes += matrix.size_bytes();
    return matrix;
  }

  std::string_view Functor() const {
    constexpr std::array kNames = {"Second", "Add", "Mul", "Maximum", "Minimum"};
    return kNames[static_cast<size_t>(routine_.merge)];
  }

  // The first words are the matrices' addresses, so the text does not depend on where they lie.
  void Add(const RoutineCall& call, int64_t threads, Traffic traffic, bool shares_memory = false) {
    const int64_t blocks = std::min(CeilDiv(threads, kBlockThreads), kResidentBlocks);
    NumberWriter writer(static_cast<int>(call.matrices.size()));
    std::vector<std::string> arguments;
    arguments.reserve(call.matrices.size());
    for (const Matrix& matrix : call.matrices) {
      arguments.push_back(
          Cat("static_cast<", TypeName(matrix.dtype), "*>(args.at[", arguments.size(), "])"));
    }
    for (const int64_t number : call.numbers)
      arguments.push_back(writer.Text({number, sizes_vary_}, "I64"));
    for (const int64_t divisor : call.divisors)
      arguments.push_back(writer.Divisor({divisor, sizes_vary_}, true));
    arguments.push_back(writer.Text({blocks, sizes_vary_}, "I64"));
    Launch& launch = launches_.list.emplace_back(
        Launch{writer.Finish(Cat("{\n  ", call.function, "(", Join(arguments), ");\n}\n"),
                             writer.end_word()),
               {},
               blocks,
               shares_memory ? kBlockThreads * kWideBytes : 0,
               traffic});
    for (int word = 0; word < std::ssize(call.matrices); ++word) {
      const Matrix& matrix = call.matrices[word];
      // There may be no scratch memory for an empty one to lie in.
      if (matrix.numel() == 0) continue;
      launch.addresses.push_back({word, matrix.buffer});
      launch.code.words[word] = matrix.offset * SizeBytes(matrix.dtype);
    }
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

    const std::string_view descending = routine_.descending ? "true" : "false";
    const int64_t padded = RoundUp(values.columns, first_run);
    Add({Cat("SortRuns<", descending, ">"),
         {values, order},
         {values.rows, values.columns, first_run},
         {padded}},
        values.rows * padded, {values.size_bytes(), order.size_bytes()}, true);
    for (const int64_t run : merged_runs) {
      Add({Cat("MergeRuns<", descending, ", ", kMergeWays, ">"),
           {values, order, spare},
           {values.rows, run},
           {values.columns}},
          values.numel(), {values.size_bytes() + order.size_bytes(), order.size_bytes()});
      std::swap(order, spare);
    }
  }

  void Scan(const Matrix& values, const Matrix& result) {
    const int threads = PowerOfTwoAtLeast(CeilDiv(values.columns, kLanes), kBlockThreads);
    const int64_t pieces = CeilDiv(values.columns, int64_t{threads} * kLanes);
    const Matrix totals = Scratch(IsFloat(values.dtype) ? DType::kF64 : DType::kI64, values.rows,
                                  pieces > 1 ? pieces : 0);
    const auto launch = [&](std::string_view only_totals, Traffic traffic) {
      Add({Cat("ScanPieces<", Functor(), ", ", only_totals, ", ", kLanes, ">"),
           {values, totals, result},
           {values.rows, values.columns, threads},
           {pieces}},
          values.rows * pieces * threads, traffic, true);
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
    const int64_t outer = routine_.outer;
    const Matrix index{0, DType::kI64, 1, updates};
    const Matrix order = updates > 1 ? Scratch(DType::kI64, 1, updates) : index;
    Traffic traffic = LeastTraffic(routine_);
    if (updates > 1) {
      Sort(index, order);
      traffic.bytes_read += order.size_bytes();
    }
    const int64_t row_threads =
        std::min(columns, RoundUp(CeilDiv(columns, kLanes), kLeastRowThreads));
    const Matrix values{1, routine_.dtype, updates * outer, columns};
    const Matrix result{2, routine_.dtype, outer * routine_.rows, columns};
    Add({Cat("PutRows<", Functor(), ">"),
         {index, values, order, result},
         {routine_.rows, columns, updates},
         {outer, row_threads}},
        updates * outer * row_threads, traffic);
  }

  const Routine& routine_;
  const bool sizes_vary_;
  Launches launches_;
};

}  // namespace

Launches RoutineLaunches(const Routine& routine, bool sizes_vary) {
  return Stager(routine, sizes_vary).Run();
}

}  // namespace graphopt::cuda
