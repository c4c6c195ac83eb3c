#ifndef SERVER_SHARD_SPARE_KEEPER_H_
#define SERVER_SHARD_SPARE_KEEPER_H_

#include <cstdint>

#include "base/clock.h"
#include "server/shard/forecaster.h"

namespace offloadd {

// Decides when a shard's extents have spare memory. Unless the trainer requires it, they have it
// only while memory is plentiful, and give it back when a job needs it.
//
// One thread at a time, and no update may be running. A refused request changes nothing that a
// step's result depends on.
class SpareKeeper {
 public:
  enum class GivenBack { kNothing, kMemory, kLater };

  // All of these outlive it.
  SpareKeeper(const ShardRoot& root, const ExtentList& extents, LaggingState& lagging,
              Forecaster& forecaster)
      : root_(root), extents_(extents), lagging_(lagging), forecaster_(forecaster) {}

  // Takes up what an earlier daemon left, which may have lent the slots.
  void Recover();

  Status Expect(const wire::Expect& expect, wire::Reply& reply);

  // Returns a descriptor that stays the extent's.
  StatusOr<int> Share(const wire::ShareSpare& share) const;

  // The trainer has delivered all that it put in the spare slots, and puts no more there.
  void EndLoan() { is_lent_ = false; }

  // Leaves the shard as if there were no early update: nothing lags, is moved, or is forecast.
  void Settle();

  // Frees what is not required. Slots that are lent are freed by the next step's Expect, or by a
  // later call. Nothing is taken again for some seconds.
  GivenBack GiveBack();

  // For a trainer that takes over, since the one before may still have the slots mapped.
  void DropAll();

  // Call it after extents have been dropped.
  void Count();

  bool has_any() const { return memory_bytes_ > 0; }
  int64_t memory_bytes() const { return memory_bytes_; }
  int64_t optional_bytes() const { return optional_bytes_; }

 private:
  Status Take(bool required);
  void Drop(bool required_too);

  const ShardRoot& root_;
  const ExtentList& extents_;
  LaggingState& lagging_;
  Forecaster& forecaster_;
  bool is_lent_ = false;
  Clock::time_point wanted_until_;
  int64_t memory_bytes_ = 0, optional_bytes_ = 0;
};

}  // namespace offloadd

#endif  // SERVER_SHARD_SPARE_KEEPER_H_
