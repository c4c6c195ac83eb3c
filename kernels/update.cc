#include "kernels/update.h"

#include <strings.h>

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/update.cc"
#include "hwy/foreach_target.h"
// Highway's own header must follow foreach_target.h.
#include "hwy/highway.h"
// The rules share this file, since each file of their own would parse Highway for every target.
#include "kernels/rules/adagrad-inl.h"
#include "kernels/rules/adam-inl.h"
#include "kernels/rules/lion-inl.h"
#include "kernels/rules/sgd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offloadd::HWY_NAMESPACE {

void AdvanceAverageImpl(const uint32_t* master, uint32_t master_mask, float rate, int64_t count,
                        float* average, UndoRecord& undo) {
  const FlushSubnormals flush;
  ForEachFloatTile(average, count, undo, [&](float* tile, int64_t at, int64_t length) HWY_ATTR {
    const PaddedTile bits(master + at, length);
    for (size_t i = 0; i < kTileElements; i += hn::Lanes(Floats())) {
      const Bits word = hn::And(hn::LoadU(Words(), bits.values + i), AllBits(master_mask));
      Blend(hn::BitCast(Floats(), word), rate, tile + i);
    }
  });
}

const char* TargetNameImpl() { return hwy::TargetName(HWY_TARGET); }

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace offloadd {
namespace {

using Kind = KernelTask::Kind;

// Which arrays a task overwrites that it needs again if it is repeated.
struct Overwritten {
  bool state, slot, spare;
};

void CopyArrays(StateSchema schema, Overwritten which, const UpdateArrays& from,
                const UpdateArrays& to, int64_t count) {
  for (int plane = 0; which.state && plane < schema.size(); ++plane) {
    memcpy(to.planes[plane], from.planes[plane], count * schema.BytesIn(plane));
  }
  if (which.slot) memcpy(to.slot, from.slot, count * SizeOf(from.slot_dtype));
  if (which.spare) memcpy(to.spare, from.spare, count * SizeOf(from.slot_dtype));
}

// Restores the tile that an interrupted call was working on, and returns its number.
int64_t RollBack(StateSchema schema, const KernelTask& task, const UpdateArrays& arrays,
                 UndoRecord& undo) {
  if (undo.tiles_begun == 0) return 0;
  const int64_t tile = undo.tiles_begun - 1, elements = UpdateTileElements(schema);
  UndoRecord::Tile& memory = undo.saved[tile & 1];
  const UpdateArrays saved = {.planes = schema.Locate(memory.state, elements),
                              .slot = memory.gradient,
                              .slot_dtype = arrays.slot_dtype,
                              .spare = memory.gradient + kTileElements / 2};
  const bool moves = task.kind == Kind::kForecast && arrays.spare != nullptr;
  const Overwritten which = {task.settings != nullptr, moves || OverwritesGradient(arrays), moves};
  const int64_t at = tile * elements, count = std::min(elements, arrays.count - at);
  CopyArrays(schema, which, saved, arrays.Part(schema, at, count), count);
  return tile;
}

// Works on a copy that is padded with zeros, so that the tail runs the arithmetic of the body.
double RunPartialTile(StateSchema schema, UpdateKernel* kernel, const KernelTask& task,
                      const UpdateArrays& tail, int64_t tile, UndoRecord& undo) {
  alignas(64) UndoRecord::Tile memory = {};
  float accumulator[kTileElements] = {}, spare[kTileElements] = {};
  UpdateArrays padded = tail;
  padded.count = UpdateTileElements(schema);
  padded.planes = schema.Locate(memory.state, padded.count);
  padded.slot = memory.gradient;
  if (tail.spare != nullptr) padded.spare = spare;
  if (tail.accumulator != nullptr) {
    std::copy_n(tail.accumulator, tail.count, accumulator);
    padded.accumulator = accumulator;
  }
  // A slot that is neither read nor written may be in the trainer's hands.
  const bool reads_slot =
      task.kind == Kind::kForecast || tail.writes_weights || GradientIsInSlot(tail);
  CopyArrays(schema, {true, reads_slot, tail.spare != nullptr}, tail, padded, tail.count);
  const double moved = kernel(task, padded, tile, undo);
  const bool moves = task.kind == Kind::kForecast && tail.spare != nullptr;
  CopyArrays(schema, {task.settings != nullptr, tail.writes_weights, moves}, padded, tail,
             tail.count);
  return moved;
}

double RunTask(StateSchema schema, UpdateKernel* kernel, const KernelTask& task,
               const UpdateArrays& arrays, UndoRecord& undo) {
  const int64_t tile_elements = UpdateTileElements(schema);
  const int64_t first_tile = RollBack(schema, task, arrays, undo);
  const int64_t whole_tiles = arrays.count / tile_elements;
  const int64_t begin = first_tile * tile_elements, end = whole_tiles * tile_elements;
  double moved = 0;
  if (begin < end) moved = kernel(task, arrays.Part(schema, begin, end - begin), first_tile, undo);
  if (end == arrays.count) return moved;
  const UpdateArrays tail = arrays.Part(schema, end, arrays.count - end);
  return moved + RunPartialTile(schema, kernel, task, tail, whole_tiles, undo);
}

UpdateKernel* KernelOf(Algorithm algorithm) {
  static constexpr auto kTable = UpdateRuleTable();
  return kTable[static_cast<size_t>(algorithm)].kernel;
}

const UpdateRule& RuleFor(const UpdateSettings& settings) {
  return RuleOf(settings.algorithm, settings.format, settings.averaged);
}

}  // namespace

UpdateArrays UpdateArrays::Part(StateSchema schema, int64_t first, int64_t length) const {
  UpdateArrays part = *this;
  part.planes = schema.Advance(planes, first);
  if (accumulator != nullptr) part.accumulator += first;
  part.slot = static_cast<char*>(slot) + first * SizeOf(slot_dtype);
  if (spare != nullptr) part.spare = static_cast<char*>(spare) + first * SizeOf(slot_dtype);
  part.count = length;
  part.place += first;
  return part;
}

double ApplyUpdate(const UpdateRuleRow& row, const UpdateSettings& settings,
                   const UpdateArrays& arrays, UndoRecord& undo) {
  const PlaneList planes = StoredPlanes(row.rule.schema, settings.format, settings.averaged);
  const KernelTask task = {Kind::kUpdate, settings.format, settings.averaged, &settings};
  return RunTask(planes.schema(), row.kernel, task, arrays, undo);
}

double ApplyUpdate(const UpdateSettings& settings, const UpdateArrays& arrays, UndoRecord& undo) {
  const KernelTask task = {Kind::kUpdate, settings.format, settings.averaged, &settings};
  return RunTask(RuleFor(settings).schema, KernelOf(settings.algorithm), task, arrays, undo);
}

double ApplyAndForecast(const UpdateRule& rule, const UpdateSettings* lagging, Forecast* forecast,
                        const UpdateArrays& arrays, UndoRecord& undo) {
  if (forecast != nullptr && forecast->settings.eps > kLargestForecastEps)
    forecast->overflowed = true;
  const KernelTask task = {Kind::kForecast, rule.format, rule.averaged, lagging, forecast};
  return RunTask(rule.schema, KernelOf(rule.algorithm), task, arrays, undo);
}

void CompleteForecast(const UpdateSettings& settings, std::span<const uint32_t> list,
                      const UpdateArrays& arrays) {
  UndoRecord unused;
  KernelOf(settings.algorithm)(
      {Kind::kComplete, settings.format, settings.averaged, &settings, nullptr, list}, arrays, 0,
      unused);
}

HWY_EXPORT(AdvanceAverageImpl);

void AdvanceAverage(const UpdateSettings& settings, const UpdateArrays& arrays, UndoRecord& undo) {
  const UpdateRule& rule = RuleFor(settings);
  const auto* master = static_cast<const uint32_t*>(arrays.planes[0]);
  auto* average = static_cast<float*>(arrays.planes[rule.schema.size() - 1]);
  const uint32_t mask = ~(rule.is_packed() ? packed::kCodeMask : 0);
  const auto rate = static_cast<float>(1 - settings.average_decay);
  HWY_DYNAMIC_DISPATCH(AdvanceAverageImpl)(master, mask, rate, arrays.count, average, undo);
}

HWY_EXPORT(TargetNameImpl);

const char* SimdTargetName() { return HWY_DYNAMIC_DISPATCH(TargetNameImpl)(); }

std::vector<std::string> SimdTargetNames() {
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    names.emplace_back(hwy::TargetName(target));
  }
  return names;
}

bool ChooseSimdTarget(const std::string& name) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (strcasecmp(name.c_str(), hwy::TargetName(target)) != 0) continue;
    hwy::DisableTargets(target - 1);  // Better targets have lower bits.
    return true;
  }
  return false;
}

}  // namespace offloadd
#endif
