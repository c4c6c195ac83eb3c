#ifndef SERVER_INSPECT_METRICS_H_
#define SERVER_INSPECT_METRICS_H_

#include "server/shard/registry.h"

namespace offloadd {

// Serves /metrics over HTTP until destroyed. Figures are gathered at each scrape, so steps pay
// nothing and a job's series end with it. docs/monitoring.md lists them. Thread-safe.
// `registry` outlives it.
class MetricsServer {
 public:
  static StatusOr<std::unique_ptr<MetricsServer>> Start(const std::string& address,
                                                        const Registry& registry);
  virtual ~MetricsServer() = default;
  virtual int port() const = 0;
};

}  // namespace offloadd

#endif  // SERVER_INSPECT_METRICS_H_
