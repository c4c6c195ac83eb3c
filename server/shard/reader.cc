#include "server/shard/reader.h"

#include <algorithm>
#include <cstring>

#include "kernels/state_codec.h"

namespace offloadd {

Status DescribeExtent(const Layout& layout, int64_t extent,
                      absl::FunctionRef<int64_t(int64_t)> steps, wire::Reply& reply) {
  if (extent < 0 || extent >= std::ssize(layout.extents)) return Invalid("no such extent");
  int64_t first = 0;
  for (int64_t e = 0; e < extent; ++e) first += layout.extents[e]->description().tensors_size();
  *reply.mutable_add() = layout.extents[extent]->description();
  for (int t = 0; t < reply.add().tensors_size(); ++t) reply.add_tensor_steps(steps(first + t));
  return {};
}

StatusOr<int> Reader::OpenWindow() {
  ASSIGN_OR_RETURN(window_, Region::Create("offloadd-window", kFetchWindowBytes));
  return window_.fd();
}

Status Reader::Describe(const wire::Describe& describe, wire::Reply& reply) {
  ASSIGN_OR_RETURN(const auto layout, leases_->Advance(*lease_, 0));
  return DescribeExtent(
      *layout, describe.extent(), [&](int64_t tensor) { return tensors_[tensor].steps; }, reply);
}

Status Reader::Fetch(const wire::Fetch& fetch, wire::Reply& reply) {
  RETURN_IF_ERROR(whole_);
  ASSIGN_OR_RETURN(const auto layout, leases_->Advance(*lease_, 0));
  const std::vector<Block>& blocks = layout->blocks;
  const auto position_of = [&](int64_t block) {
    return block < std::ssize(blocks) ? blocks[block].position : layout->parameters;
  };
  const int64_t first =
      std::ranges::lower_bound(blocks, fetch.position(), {}, &Block::position) - blocks.begin();
  const StateSchema schema = fetch.stored() ? rule_.schema : rule_.states;
  if (fetch.average() && (!rule_.averaged || fetch.stored() || fetch.states() != 1)) {
    return Invalid("the job keeps no average: give its optimizer average_decay");
  }
  if (fetch.states() < 1 || fetch.states() > schema.size() || fetch.position() < position_ ||
      fetch.position() != position_of(first)) {
    return Invalid("a fetch takes 1 to ", schema.size(), " states, from where another ended");
  }
  const int64_t end = std::min(first + FetchElements(fetch.states()) / StoreShape::kBlockElements,
                               std::ssize(blocks));
  const int64_t count = position_of(end) - fetch.position();
  if (window_.size() == 0) reply.mutable_data()->resize(schema.BytesBefore(fetch.states()) * count);
  char* out = window_.size() == 0 ? reply.mutable_data()->data() : window_.At<char>(0);

  BlockLoop loop;
  for (int64_t block = first; block < end; ++block)
    loop.items.push_back({block, BlockLoop::Use::kRead});
  loop.body = [&](int64_t /*item*/, const Block& block, const Pages& pages) {
    for (int state = 0; state < fetch.states(); ++state) {
      const int64_t size = schema.BytesIn(state);
      char* to =
          out + schema.BytesBefore(state) * count + (block.position - fetch.position()) * size;
      for (int64_t c = block.first_chunk; c < block.end_chunk; ++c) {
        const Chunk& chunk = layout->chunks[c];
        const PlanePointers planes = rule_.schema.Advance(pages.state.planes, chunk.at);
        if (fetch.stored()) {
          memcpy(to, planes[state], chunk.count * size);
        } else {
          DecodeState(rule_, fetch.average() ? schema.size() - 1 : state, planes, chunk.count, to);
        }
        to += chunk.count * size;
      }
    }
  };
  RETURN_IF_ERROR(RunLoop(resources_.pool, *layout, std::move(loop)));
  const bool more = end < std::ssize(blocks);
  if (more) blocks[end].extent->state().ReadAhead(blocks[end].index);
  position_ = position_of(end);
  reply.set_elements(count);
  return leases_->Advance(*lease_, more ? end : INT64_MAX).status();
}

Status Reader::Visit(std::span<const int64_t> chunks, Cancelled cancelled,
                     absl::FunctionRef<void(const Chunk&, const Page&)> visit) {
  ASSIGN_OR_RETURN(const auto held, layout());
  const size_t blocks_at_once = 16 * static_cast<size_t>(resources_.pool.threads());
  for (size_t next = 0; next < chunks.size();) {
    if (cancelled()) return absl::CancelledError("the caller has gone");
    RETURN_IF_ERROR(leases_->Advance(*lease_, held->chunks[chunks[next]].block).status());
    BlockLoop loop;
    std::vector<size_t> starts;
    for (; next < chunks.size(); ++next) {
      const int64_t block = held->chunks[chunks[next]].block;
      if (loop.EndsWith(block)) continue;
      if (loop.items.size() == blocks_at_once) break;
      loop.items.push_back({block, BlockLoop::Use::kRead});
      starts.push_back(next);
    }
    starts.push_back(next);
    loop.body = [&](int64_t item, const Block& /*block*/, const Pages& pages) {
      for (size_t c = starts[item]; c < starts[item + 1]; ++c) {
        visit(held->chunks[chunks[c]], pages.state);
      }
    };
    RETURN_IF_ERROR(RunLoop(resources_.pool, *held, std::move(loop)));
  }
  return leases_->Advance(*lease_, INT64_MAX).status();
}

}  // namespace offloadd
