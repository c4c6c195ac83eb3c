// What a DeepSpeed config says about the memory that a job needs.
#ifndef CLIENT_CTL_DEEPSPEED_CONFIG_H_
#define CLIENT_CTL_DEEPSPEED_CONFIG_H_

#include "client/ctl/command.h"

namespace offloadd {

// Adds the flags of `plan` that the file of --config stands for, where they are not given. It
// assumes bfloat16 and accumulation where the config has "auto".
StatusOr<Command> WithDeepSpeedConfig(Command command);

}  // namespace offloadd

#endif  // CLIENT_CTL_DEEPSPEED_CONFIG_H_
