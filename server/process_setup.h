// Undoes what the daemon inherits from its starter that could end it, stall it or slow it.
#ifndef SERVER_PROCESS_SETUP_H_
#define SERVER_PROCESS_SETUP_H_

namespace offloadd {

// These come before any other thread starts, and this one before any file is opened. A closed
// standard stream gets /dev/null, or a job's memory would get its number, and the log with it. From
// now on, lines of the log that nobody reads are dropped.
void SecureStandardStreams();

// Passing a limit becomes an error and not a signal, and threads get small stacks.
void PrepareForLimits();

// For a daemon that one rank starts for all: takes every CPU and memory node of the cpuset.
void DropBinding();

}  // namespace offloadd

#endif  // SERVER_PROCESS_SETUP_H_
