// Times the fused kernels, in the cache and well past it. Names are workload/dtype/size.
#include <benchmark/benchmark.h>

#include "bench/run_bench.h"
#include "bench/workloads.h"
#include "graphopt/ir/io.h"

int main(int argc, char** argv) {
  using namespace graphopt;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  for (const int64_t side : {256, 4096, 8192}) {
    for (const char* dtype : {"bf16", "f16", "f32"}) {
      for (const auto& [name, text] : bench::Fp8Workloads(side, side, dtype))
        bench::RegisterRuns(Cat(name, "/", dtype, "/", side), ParseGraph(text));
    }
  }
  for (const int64_t batch : {2, 64, 256}) {
    for (const auto& [name, text] : bench::BatchNormWorkloads(batch, 56))
      bench::RegisterRuns(Cat(name, "/f32/", batch), ParseGraph(text));
  }
  return bench::RunRegistered();
}
