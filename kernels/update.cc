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

const char* TargetNameImpl() { return hwy::TargetName(HWY_TARGET); }

}  // namespace offloadd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace offloadd {
namespace {

// Copies the first `count` elements of each plane and of the slot.
void CopyState(StateSchema schema, const UpdateArrays& from, const UpdateArrays& to,
               int64_t count) {
  for (int plane = 0; plane < schema.size(); ++plane) {
    memcpy(to.planes[plane], from.planes[plane], count * schema.BytesIn(plane));
  }
  memcpy(to.slot, from.slot, count * SizeOf(from.slot_dtype));
}

UpdateArrays ArraysIn(UndoRecord::Tile& tile, StateSchema schema, DType slot_dtype) {
  const int64_t count = UpdateTileElements(schema);
  return {schema.Locate(tile.state, count), nullptr, tile.gradient, slot_dtype, count};
}

// Restores the tile that an interrupted call was working on, and returns its number.
int64_t RollBack(StateSchema schema, const UpdateArrays& arrays, UndoRecord& undo) {
  if (undo.tiles_begun == 0) return 0;
  const int64_t tile = undo.tiles_begun - 1;
  const UpdateArrays saved = ArraysIn(undo.saved[tile & 1], schema, arrays.slot_dtype);
  const int64_t at = tile * saved.count;
  const int64_t count = std::min(saved.count, arrays.count - at);
  CopyState(schema, saved, arrays.Part(schema, at, count), count);
  return tile;
}

// Works on a copy that is padded with zeros, so that the tail runs the arithmetic of the body.
double UpdatePartialTile(const UpdateRuleRow& row, const UpdateSettings& settings,
                         const UpdateArrays& tail, int64_t tile, UndoRecord& undo) {
  alignas(64) UndoRecord::Tile memory = {};
  float accumulator[kTileElements] = {};
  UpdateArrays padded = ArraysIn(memory, row.rule.schema, tail.slot_dtype);
  CopyState(row.rule.schema, tail, padded, tail.count);
  if (tail.accumulator != nullptr) {
    std::copy_n(tail.accumulator, tail.count, accumulator);
    padded.accumulator = accumulator;
  }
  const double moved = row.kernel(settings, padded, tile, undo);
  CopyState(row.rule.schema, padded, tail, tail.count);
  return moved;
}

}  // namespace

double ApplyUpdate(const UpdateRuleRow& row, const UpdateSettings& settings,
                   const UpdateArrays& arrays, UndoRecord& undo) {
  const StateSchema schema = row.rule.schema;
  const int64_t tile_elements = UpdateTileElements(schema);
  const int64_t first_tile = RollBack(schema, arrays, undo);
  const int64_t whole_tiles = arrays.count / tile_elements;
  const int64_t begin = first_tile * tile_elements, end = whole_tiles * tile_elements;
  double moved = 0;
  if (begin < end) {
    moved = row.kernel(settings, arrays.Part(schema, begin, end - begin), first_tile, undo);
  }
  if (end == arrays.count) return moved;
  const UpdateArrays tail = arrays.Part(schema, end, arrays.count - end);
  return moved + UpdatePartialTile(row, settings, tail, whole_tiles, undo);
}

double ApplyUpdate(const UpdateSettings& settings, const UpdateArrays& arrays, UndoRecord& undo) {
  static constexpr auto kTable = UpdateRuleTable();
  return ApplyUpdate(kTable[static_cast<size_t>(settings.algorithm)], settings, arrays, undo);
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
