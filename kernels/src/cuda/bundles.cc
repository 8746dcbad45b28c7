#include "kernels/internal/cuda/bundles.h"

#include <algorithm>

#include "kernels/internal/cuda/generator.h"

namespace graphopt::cuda {

Launches BundleLaunches(const Bundle& bundle, const Kernel& body, const Variation& variation) {
  // A launch copies all the words that its kernel declares, so a small bundle declares fewer.
  constexpr int kFewWords = 512;
  const Geometry geometry = ChooseMemberGeometry(body, variation);
  const auto table = static_cast<int>(GenerateBundle(body, geometry, variation, 0).words.size());
  const int width = kMemberHeadWords + body.num_buffers;
  const auto num_members = static_cast<int>(bundle.members.size());
  const int num_words = num_members <= (kFewWords - table) / width ? kFewWords : kMostWords;
  const int most_members = std::max((num_words - table) / width, 1);
  const Code code = GenerateBundle(body, geometry, variation, std::max(num_words, table + width));
  int64_t partial_bytes = 0;
  for (const Reduction& reduction : body.reductions) partial_bytes += ReducerBytes(body, reduction);
  const int64_t member_counters = std::ssize(body.reductions);

  Launches launches;
  for (int first = 0; first < num_members; first += most_members) {
    const int count = std::min(most_members, num_members - first);
    const auto start = bundle.members.begin() + first;
    Launch& launch = launches.list.emplace_back(Launch{
        code, {}, 0, geometry.shared_bytes, LeastTraffic(Bundle{body, {start, start + count}})});
    std::vector<int64_t>& words = launch.code.words;
    words[kBundleHeadWords - 1] = count;
    bool meets = false;
    for (int i = 0; i < count; ++i) {
      const Bundle::Member& member = start[i];
      const int64_t blocks = MemberBlocks(geometry, member.size);
      int word = table + i * width;
      words[word++] = launch.blocks | blocks << 32;
      words[word++] = member.size;
      for (int buffer = 0; buffer < body.num_buffers; ++buffer) {
        launch.addresses.push_back({word, (first + i) * body.num_buffers + buffer});
        words[word++] = member.offsets_bytes[buffer];
      }
      launch.blocks += blocks;
      if (blocks == 1 || member_counters == 0) continue;
      meets = true;
      const int64_t bytes = blocks * partial_bytes + 4 * member_counters;
      launch.traffic.bytes_read += bytes;
      launch.traffic.bytes_written += bytes;
    }
    if (!meets) continue;
    const int scratch = num_members * body.num_buffers;
    launch.addresses.insert(launch.addresses.end(), {{0, scratch}, {1, scratch + 1}});
    launches.scratch_bytes = std::max(launches.scratch_bytes, launch.blocks * partial_bytes);
    launches.num_counters = std::max(launches.num_counters, count * member_counters);
  }
  return launches;
}

}  // namespace graphopt::cuda
