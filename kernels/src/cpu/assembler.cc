// Turns a LaneProgram into a MapLoop, in AVX2's or AVX-512's machine code.
#include <algorithm>
#include <cstring>
#include <mutex>
#include <new>
#include <utility>

#include "kernels/internal/cpu/fused_loops.h"
#include "kernels/src/cpu/lanes.h"

#ifdef __x86_64__
#include <sys/mman.h>
#include <xbyak/xbyak.h>

namespace graphopt::cpu {
namespace {

using Xbyak::Address;
using Xbyak::Reg64;
using Xbyak::Xmm;

bool HasEffect(const LaneInstr& instr) {
  return instr.op == LaneOp::kStore || instr.op == LaneOp::kPrefetch;
}
bool HasAddress(const LaneInstr& instr) { return HasEffect(instr) || instr.op == LaneOp::kLoad; }
// It is read again where it lies, and so never needs saving.
bool IsAtHand(const LaneInstr& instr) { return instr.op == LaneOp::kConstant || instr.uniform; }

// The program for several vectors side by side, whose chains of dependence then overlap.
class Body {
 public:
  struct Value {
    const LaneInstr* instr;
    int vector;
    std::array<int, 4> operands;
    std::vector<int> users = {};  // the next is last
  };

  Body(const LaneProgram& program, int vectors) {
    std::vector<bool> needed(program.size());
    for (size_t i = program.size(); i-- > 0;) {
      needed[i] = needed[i] || HasEffect(program[i]);
      for (const int operand : program[i].operands) {
        if (needed[i] && operand >= 0) needed[operand] = true;
      }
    }
    std::vector<int> first(program.size());
    for (size_t i = 0; i < program.size(); ++i) {
      first[i] = static_cast<int>(values.size());
      for (int vector = 0; needed[i] && vector < (IsAtHand(program[i]) ? 1 : vectors); ++vector) {
        Value& value = values.emplace_back(Value{&program[i], vector, program[i].operands});
        for (int& operand : value.operands) {
          if (operand >= 0) operand = first[operand] + (IsAtHand(program[operand]) ? 0 : vector);
        }
      }
    }
    for (int i = static_cast<int>(values.size()); i-- > 0;) {
      for (const int operand : values[i].operands) {
        if (operand >= 0) values[operand].users.push_back(i);
      }
    }
  }

  // The most values that must be held at once.
  int Pressure() const {
    std::vector<int> ending(values.size());
    int most = 0;
    for (int held = 0, i = 0; const Value& value : values) {
      held -= ending[i++];
      if (value.users.empty() || IsAtHand(*value.instr)) continue;
      most = std::max(most, ++held);
      ++ending[value.users.front()];
    }
    return most;
  }

  std::vector<Value> values;
};

// A MapLoop gets its operands in rdi, its rows in rsi and its columns in rdx. rcx counts columns.
class Assembler : public Xbyak::CodeGenerator {
 public:
  Assembler(const LaneProgram& program, Isa isa, std::vector<uint8_t>& memory)
      : CodeGenerator(memory.size(), memory.data()),
        program_(program),
        wide_(isa == Isa::kAvx512),
        bytes_(wide_ ? 64 : 32),
        holders_(wide_ ? 31 : 15, -1),
        spare_(Vector(static_cast<int>(holders_.size()))) {
    for (const LaneInstr& instr : program) {
      if (HasAddress(instr)) num_operands_ = std::max(num_operands_, instr.number + 1);
    }
    const std::array saved = {rbp, rbx, r12, r13, r14, r15};
    for (const Reg64& one : saved) push(one);
    mov(rbp, rsp);
    sub(rsp, Body(program, 1).Pressure() * kMostVectors * bytes_);
    and_(rsp, -bytes_);
    Rows();
    mov(rsp, rbp);
    for (size_t i = saved.size(); i-- > 0;) pop(saved[i]);
    vzeroupper();
    ret();
    while (getSize() % bytes_ != 0) int3();
    L(pool_);
    for (const auto& [low, high] : constants_) {
      for (int lane = 0; lane < bytes_ / 4; ++lane) dd(lane % 2 == 0 ? low : high);
    }
  }

  // Of the code and the constants for one instruction.
  static constexpr size_t kMostBytes = 512;

 private:
  static constexpr int kMostVectors = 4;

  void Rows() {
    const int lanes = bytes_ / 4;
    // Two registers are left for constants.
    const int room =
        (static_cast<int>(holders_.size()) - 2) / std::max(Body(program_, 1).Pressure(), 1);
    const int vectors = std::clamp(room, 1, kMostVectors) / 2 * 2;
    Xbyak::Label row;
    Xbyak::Label many;
    Xbyak::Label rest;
    Xbyak::Label one;
    Xbyak::Label done;
    for (int i = 0; i < std::min<int>(num_operands_, bases_.size()); ++i) mov(bases_[i], Data(i));
    L(row);
    xor_(ecx, ecx);
    if (vectors > 1) {
      jmp(rest, T_NEAR);
      L(many);
      Emit(Body(program_, vectors));
      add(rcx, vectors * lanes);
      L(rest);
      lea(rax, ptr[rcx + vectors * lanes]);
      cmp(rax, rdx);
      jle(many, T_NEAR);
      cmp(rcx, rdx);
      jge(done, T_NEAR);
    }
    L(one);
    Emit(Body(program_, 1));
    add(rcx, lanes);
    cmp(rcx, rdx);
    jl(one, T_NEAR);
    L(done);
    for (int i = 0; i < num_operands_; ++i) {
      const Address step = qword[rdi + i * sizeof(Operand) + offsetof(Operand, row_step)];
      if (i < std::ssize(bases_)) {
        add(bases_[i], step);
      } else {
        mov(rax, step);
        add(Data(i), rax);
      }
    }
    dec(rsi);
    jg(row, T_NEAR);
  }

  Address Data(int operand) const { return qword[rdi + operand * sizeof(Operand)]; }

  Xmm Vector(int index, int fraction = 1) const {
    const int bits = std::max(bytes_ * 8 / fraction, 128);
    return {bits == 512 ? Xmm::ZMM : bits == 256 ? Xmm::YMM : Xmm::XMM, index};
  }
  Xmm Half(const Xmm& whole) const { return Vector(whole.getIdx(), 2); }
  static Xbyak::Ymm AsYmm(const Xmm& vector) { return Xbyak::Ymm(vector.getIdx()); }

  Address Place(const Body::Value& value) {
    const LaneInstr& instr = *value.instr;
    if (instr.op == LaneOp::kConstant) {
      const std::pair bits(instr.number, instr.dtype == DType::kI64 ? instr.part : instr.number);
      const auto known = std::ranges::find(constants_, bits) - constants_.begin();
      if (known == std::ssize(constants_)) constants_.push_back(bits);
      return ptr[rip + pool_ + static_cast<int>(known) * bytes_];
    }
    const bool has_base = instr.number < std::ssize(bases_);
    if (!has_base) mov(rax, Data(instr.number));
    const Reg64 base = has_base ? bases_[instr.number] : rax;
    const int size = SizeBytes(instr.dtype);
    return instr.uniform
               ? ptr[base]
               : ptr[base + rcx * size + value.vector * bytes_ / 4 * size + instr.part * bytes_];
  }
  Address Slot(int slot) const { return ptr[rsp + slot * bytes_]; }

  // Evicts the value whose next use is furthest, as Belady's algorithm does (1966).
  int FreeRegister(Body& body, const std::array<int, 4>& kept) {
    const auto distance = [&](int held) {
      if (held < 0) return INT32_MAX;
      if (std::ranges::count(kept, held) > 0) return -1;
      return body.values[held].users.back() + (IsAtHand(*body.values[held].instr) ? 1 << 20 : 0);
    };
    const auto index =
        static_cast<int>(std::ranges::max_element(holders_, {}, distance) - holders_.begin());
    const int held = std::exchange(holders_[index], -1);
    if (held >= 0 && !IsAtHand(*body.values[held].instr) && std::ranges::count(slots_, held) == 0) {
      auto slot = std::ranges::find(slots_, -1);
      if (slot == slots_.end()) slot = slots_.insert(slot, -1);
      *slot = held;
      vmovaps(Slot(static_cast<int>(slot - slots_.begin())), Vector(index));
    }
    return index;
  }

  Xmm Fetch(Body& body, int operand, const std::array<int, 4>& kept) {
    if (const auto held = std::ranges::find(holders_, operand); held != holders_.end())
      return Vector(static_cast<int>(held - holders_.begin()));
    const int index = FreeRegister(body, kept);
    holders_[index] = operand;
    if (IsAtHand(*body.values[operand].instr)) {
      Load(Vector(index), body.values[operand]);
    } else {
      vmovaps(Vector(index),
              Slot(static_cast<int>(std::ranges::find(slots_, operand) - slots_.begin())));
    }
    return Vector(index);
  }

  void Emit(Body body) {
    for (int i = 0; i < std::ssize(body.values); ++i) {
      const Body::Value& value = body.values[i];
      if (IsAtHand(*value.instr)) continue;
      std::array<Xmm, 4> in;
      for (size_t j = 0; j < in.size() && value.operands[j] >= 0; ++j)
        in[j] = Fetch(body, value.operands[j], value.operands);
      int reused = -1;
      for (size_t j = 0; j < in.size() && value.operands[j] >= 0; ++j) {
        std::vector<int>& users = body.values[value.operands[j]].users;
        users.pop_back();
        if (!users.empty()) continue;
        holders_[reused = in[j].getIdx()] = -1;
        std::ranges::replace(slots_, value.operands[j], -1);
      }
      if (HasEffect(*value.instr)) {
        Store(value, in[0]);
        continue;
      }
      const int index = reused >= 0 ? reused : FreeRegister(body, value.operands);
      holders_[index] = i;
      value.instr->op == LaneOp::kLoad ? Load(Vector(index), value)
                                       : Compute(*value.instr, Vector(index), in);
    }
  }

  void Load(const Xmm& out, const Body::Value& value) {
    const DType dtype = value.instr->dtype;
    const Address place = Place(value);
    if (dtype == DType::kF16) return vmovups(Half(out), place);
    if (SizeBytes(dtype) >= 4) return vmovups(out, place);
    SizeBytes(dtype) == 2 ? vpmovzxwd(out, place) : vpmovzxbd(out, place);
  }

  void Store(const Body::Value& value, const Xmm& in) {
    const DType dtype = value.instr->dtype;
    const int size = SizeBytes(dtype);
    if (value.instr->op == LaneOp::kPrefetch) {
      if (value.vector * bytes_ / 4 * size % kLineBytes == 0) prefetcht1(Place(value));
      return;
    }
    if (size >= 4 || dtype == DType::kF16) return vmovups(Place(value), size >= 4 ? in : Half(in));
    const Xmm packed = Vector(spare_.getIdx(), 4 / size);
    if (wide_) {
      size == 2 ? vpmovdw(packed, in) : vpmovdb(packed, in);
    } else {
      vpackusdw(spare_, in, in);
      vpermq(AsYmm(spare_), spare_, 0x08);
      if (size == 1) vpackuswb(packed, packed, packed);
    }
    wide_ || size == 2 ? vmovups(Place(value), packed) : vmovq(Place(value), packed);
  }

  void Compute(const LaneInstr& instr, const Xmm& out, const std::array<Xmm, 4>& in) {
    const auto& [a, b, c, d] = in;
    const auto number = static_cast<uint8_t>(instr.number);
    switch (instr.op) {
      case LaneOp::kAdd: return vaddps(out, a, b);
      case LaneOp::kSub: return vsubps(out, a, b);
      case LaneOp::kMul: return vmulps(out, a, b);
      case LaneOp::kDiv: return vdivps(out, a, b);
      case LaneOp::kFma:
        if (out.getIdx() == a.getIdx()) return vfmadd213ps(out, b, c);
        if (out.getIdx() == b.getIdx()) return vfmadd213ps(out, a, c);
        if (out.getIdx() != c.getIdx()) vmovaps(out, c);
        return vfmadd231ps(out, a, b);
      case LaneOp::kSqrt: return vsqrtps(out, a);
      case LaneOp::kLeast: return vminps(out, a, b);
      case LaneOp::kGreatest: return vmaxps(out, a, b);
      case LaneOp::kRound: return wide_ ? vrndscaleps(out, a, number) : vroundps(out, a, number);
      case LaneOp::kScale: return vscalefps(out, a, b);
      case LaneOp::kAnd: return wide_ ? vpandd(out, a, b) : vpand(out, a, b);
      case LaneOp::kOr: return wide_ ? vpord(out, a, b) : vpor(out, a, b);
      case LaneOp::kXor: return wide_ ? vpxord(out, a, b) : vpxor(out, a, b);
      case LaneOp::kIntAdd: return vpaddd(out, a, b);
      case LaneOp::kIntSub: return vpsubd(out, a, b);
      case LaneOp::kIntLeast: return vpminsd(out, a, b);
      case LaneOp::kIntGreatest: return vpmaxsd(out, a, b);
      case LaneOp::kShiftLeft: return vpslld(out, a, number);
      case LaneOp::kShiftRight: return vpsrld(out, a, number);
      case LaneOp::kShiftRightSigned: return vpsrad(out, a, number);
      case LaneOp::kToFloat: return vcvtdq2ps(out, a);
      case LaneOp::kTruncate: return vcvttps2dq(out, a);
      case LaneOp::kFromHalves: return vcvtph2ps(out, Half(a));
      case LaneOp::kToHalves: return vcvtps2ph(Half(out), a, 0);
      case LaneOp::kLongAdd: return vpaddq(out, a, b);
      case LaneOp::kLongSub: return vpsubq(out, a, b);
      case LaneOp::kWiden:
        if (number == 0) return vpmovsxdq(out, Half(a));
        wide_ ? vextracti64x4(Half(spare_), Xbyak::Zmm(a.getIdx()), 1)
              : vextracti128(Half(spare_), AsYmm(a), 1);
        return vpmovsxdq(out, Half(spare_));
      case LaneOp::kNarrow:
        if (!wide_) {
          vshufps(out, a, b, 0x88);
          return vpermq(AsYmm(out), out, 0xD8);
        }
        vpmovqd(Half(spare_), b);
        vpmovqd(Half(out), a);
        return vinserti64x4(Xbyak::Zmm(out.getIdx()), Xbyak::Zmm(out.getIdx()), Half(spare_), 1);
      default: return Select(static_cast<Test>(number), out, in);
    }
  }

  void Select(Test test, const Xmm& out, const std::array<Xmm, 4>& in) {
    const auto& [a, b, then, otherwise] = in;
    const auto compare = [&](const auto& mask) {
      if (test == Test::kIntEq) return vpcmpeqd(mask, a, b);
      if (test == Test::kLongEq) return vpcmpeqq(mask, a, b);
      if (test == Test::kLongGt) return vpcmpgtq(mask, a, b);
      test == Test::kIntGt ? vpcmpgtd(mask, a, b) : vcmpps(mask, a, b, static_cast<uint8_t>(test));
    };
    wide_ ? compare(k1) : compare(spare_);
    if (wide_ && test >= Test::kLongEq) return vblendmpd(out | k1, otherwise, then);
    wide_ ? vblendmps(out | k1, otherwise, then) : vblendvps(out, otherwise, then, spare_);
  }

  const LaneProgram& program_;
  const bool wide_;
  const int bytes_;
  const std::array<Reg64, 9> bases_ = {r8, r9, r10, r11, rbx, r12, r13, r14, r15};
  int num_operands_ = 0;
  std::vector<int> holders_;  // by register: a value, or -1
  std::vector<int> slots_;    // the same on the stack
  const Xmm spare_;
  std::vector<std::pair<int32_t, int32_t>> constants_;
  Xbyak::Label pool_;
};

// The pages are never writable and executable at once.
std::shared_ptr<const void> Generate(const LaneProgram& program, Isa isa) {
  std::vector<uint8_t> memory((program.size() + 2) * Assembler::kMostBytes);
  // A sanitized call reads what lies before the function. This much keeps the constants aligned.
  constexpr size_t kLeadBytes = 64;
  const size_t size_bytes = kLeadBytes + Assembler(program, isa, memory).getSize();
  void* pages =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<void> owner(pages, [size_bytes](void* own) { munmap(own, size_bytes); });
  void* code = static_cast<std::byte*>(pages) + kLeadBytes;
  std::memcpy(code, memory.data(), size_bytes - kLeadBytes);
  if (mprotect(pages, size_bytes, PROT_READ | PROT_EXEC) != 0) throw std::bad_alloc();
  return {owner, code};
}

}  // namespace

bool CanGenerateCode() {
  static const bool can = [] {
    void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc();
    const bool allowed = mprotect(page, 1, PROT_READ | PROT_EXEC) == 0;
    munmap(page, 1);
    return allowed;
  }();
  return can;
}

std::shared_ptr<const void> Assemble(const LaneProgram& program, Isa isa) {
  static std::mutex mutex;
  static std::map<std::pair<Isa, LaneProgram>, std::weak_ptr<const void>> known;
  static size_t swept_size = 0;
  const std::scoped_lock lock(mutex);
  if (known.size() > 2 * swept_size) {
    std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
    swept_size = known.size();
  }
  std::weak_ptr<const void>& entry = known[{isa, program}];
  std::shared_ptr<const void> code = entry.lock();
  if (!code) entry = code = Generate(program, isa);
  return code;
}

}  // namespace graphopt::cpu
#else
bool graphopt::cpu::CanGenerateCode() { return false; }
std::shared_ptr<const void> graphopt::cpu::Assemble(const LaneProgram&, Isa) { return nullptr; }
#endif
