// The simulation's NCCL. The library finds these functions by name, as it finds the real ones.
#include <nccl.h>

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "kernels/dtype.h"
#include "tests/sim/simulation.h"

namespace sim = offloadd::sim;

namespace {

struct Call {
  bool reduces;
  size_t count;  // Elements for each rank.
  ncclDataType_t type;
  char* whole = nullptr;  // The backing of all ranks' parts.
};

struct Meeting {
  std::map<int, Call> calls;  // By rank.
  bool over = false;
};

std::mutex mutex;
std::condition_variable changed;
std::map<int64_t, Meeting> meetings;  // By the position in each rank's sequence of calls.
bool a_rank_died = false;
int64_t first_lost = INT64_MAX;

size_t SizeOf(ncclDataType_t type) {
  if (type == ncclUint8) return 1;
  return type == ncclFloat32 ? 4 : 2;
}

// Rounds after each addition, as a ring does.
template <typename T>
void Reduce(const std::map<int, Call>& calls) {
  for (const auto& [rank, mine] : calls) {
    for (size_t i = rank * mine.count; i < (rank + 1) * mine.count; ++i) {
      T sum = {};
      for (const auto& [other, theirs] : calls) {
        sum = offloadd::Narrow<T>(offloadd::Widen(sum) +
                                  offloadd::Widen(reinterpret_cast<T*>(theirs.whole)[i]));
      }
      reinterpret_cast<T*>(mine.whole)[i] = sum;
    }
  }
}

void Perform(const std::map<int, Call>& calls) {
  const Call& first = calls.at(0);
  for (const auto& [rank, call] : calls) {
    if (call.whole == nullptr) return;
    if (call.reduces != first.reduces || call.count != first.count || call.type != first.type) {
      return sim::Violation("the ranks' collectives differ in kind, count or type");
    }
  }
  if (!first.reduces) {
    const size_t bytes = first.count * SizeOf(first.type);
    for (const auto& [from, source] : calls) {
      for (const auto& [to, target] : calls)
        memmove(target.whole + from * bytes, source.whole + from * bytes, bytes);
    }
  } else if (first.type == ncclFloat32) {
    Reduce<float>(calls);
  } else if (first.type == ncclBfloat16) {
    Reduce<offloadd::BFloat16>(calls);
  } else if (first.type == ncclFloat16) {
    Reduce<offloadd::Float16>(calls);
  } else {
    sim::Violation("a reduction of an unexpected type");
  }
}

}  // namespace

struct ncclComm {
  void CheckCaller() {
    if (aborted) sim::Violation("a communicator was used after its abort");
    if (thread == std::thread::id()) thread = std::this_thread::get_id();
    if (thread != std::this_thread::get_id())
      sim::Violation("a communicator was used from a second thread");
  }

  ncclResult_t Issue(Call call, const void* whole, const void* part, cudaStream_t stream) {
    CheckCaller();
    sim::CheckStream(stream, rank);
    const size_t bytes = call.count * SizeOf(call.type);
    if (part != static_cast<const char*>(whole) + rank * bytes)
      sim::Violation("a collective is not in place");
    if (deferred) sim::Violation("a collective was issued while another was in progress");
    deferred = [=, this, position = issued++] {
      sim::Enqueue(stream, [=, this]() mutable {
        Call mine = call;
        mine.whole = sim::Backing(whole, bytes * size, rank);
        Meet(position, mine);
      });
    };
    if (!blocking) return ncclInProgress;
    std::exchange(deferred, nullptr)();
    return ncclSuccess;
  }

  // Like a real kernel, this waits for ever for a rank that does not come, unless it is aborted.
  void Meet(int64_t position, const Call& call) {
    std::unique_lock lock(mutex);
    if (aborted || position >= first_lost) return;
    Meeting& meeting = meetings[position];
    meeting.calls[rank] = call;
    if (std::ssize(meeting.calls) == size) {
      Perform(meeting.calls);
      meeting.over = true;
      changed.notify_all();
    }
    changed.wait(lock, [&] { return meeting.over || aborted; });
    if (!meeting.over) meeting.calls.erase(rank);
  }

  int rank, size;
  bool blocking;
  bool aborted = false;
  int64_t issued = 0;
  std::thread::id thread;
  std::function<void()> deferred;  // A non-blocking communicator queues its work only when polled.
};

namespace offloadd::sim {

std::vector<void*> NewCommunicators(int size, bool blocking) {
  static std::vector<std::unique_ptr<ncclComm>> all;
  all.clear();
  meetings.clear();
  a_rank_died = false;
  first_lost = INT64_MAX;
  std::vector<void*> handles(size);
  for (int rank = 0; rank < size; ++rank) {
    handles[rank] = all.emplace_back(new ncclComm{rank, size, blocking}).get();
  }
  return handles;
}

void ReportDeath() {
  const std::lock_guard lock(mutex);
  a_rank_died = true;
}

void LoseCollectivesFrom(int64_t position) {
  const std::lock_guard lock(mutex);
  first_lost = position;
}

int64_t CollectivesIssued(void* communicator) {
  return static_cast<ncclComm*>(communicator)->issued;
}

bool WasAborted(void* communicator) { return static_cast<ncclComm*>(communicator)->aborted; }

}  // namespace offloadd::sim

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "a simulated remote error"; }

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  comm->CheckCaller();
  if (comm->deferred) std::exchange(comm->deferred, nullptr)();
  const std::lock_guard lock(mutex);
  *state = a_rank_died ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->CheckCaller();
  const std::lock_guard lock(mutex);
  comm->aborted = true;
  changed.notify_all();
  return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) sim::Violation("a reduction other than the sum");
  return comm->Issue({true, count, type}, send, receive, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->Issue({false, count, type}, receive, send, stream);
}
