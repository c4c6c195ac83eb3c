// Takes one safeguard out of the library's CUDA device, to show that the simulation would notice.
#ifndef TESTS_SIM_SABOTAGE_H_
#define TESTS_SIM_SABOTAGE_H_

#include <set>
#include <string>

namespace offloadd::sim {

inline constexpr char kPinning[] = "pinning";
inline constexpr char kUnpinning[] = "unpinning";

// One of the two above, or the `what` of an event wait. Empty takes out nothing.
void Remove(const std::string& safeguard);

// Makes the nth piece of work that this thread queues from now on fail for lack of memory, as a
// kernel launch can. Zero fails none. Returns whether the failure that was set before has happened.
bool FailWork(int nth);

// The safeguards that the library has used so far.
std::set<std::string> SafeguardsSeen();

}  // namespace offloadd::sim

#endif  // TESTS_SIM_SABOTAGE_H_
