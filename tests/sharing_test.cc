// Several users, and the two tokens, on one daemon. Changing the user takes root.
#include <gmock/gmock.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/grpcpp.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <filesystem>
#include <fstream>

#include "base/socket.h"
#include "proto/limits.h"
#include "proto/offloadd.grpc.pb.h"
#include "proto/session.grpc.pb.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

namespace wire = v1::session;
using grpc::StatusCode;

constexpr uid_t kOwner = 60001, kOther = 60002;
constexpr char kId[] = "0000000000000007";

// The bare system call changes only this thread.
UniqueFd ConnectAs(uid_t uid, const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
  EXPECT_EQ(syscall(SYS_setresuid, -1, uid, -1), 0);
  const int result = connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof address);
  syscall(SYS_setresuid, -1, 0, -1);
  return result == 0 ? std::move(fd) : UniqueFd();
}

wire::Request OpenRequest(wire::Mode mode, uint64_t id = 7) {
  wire::Request request;
  wire::Open& open = *request.mutable_open();
  open.set_version(kProtocolVersion);
  open.set_job_id(id);
  open.set_world_size(1);
  open.set_name("run");
  open.set_mode(mode);
  open.set_epoch(mode == wire::MODE_RECONNECT ? 1 : 0);
  return request;
}

std::string FileOf(const std::string& token) {
  std::string path = testing::TempDir() + "/" + token;
  std::ofstream(path) << token;
  return path;
}

// One caller's gRPC requests about the owner's job.
struct Rpcs {
  std::unique_ptr<grpc::ClientContext> Context() const {
    auto context = std::make_unique<grpc::ClientContext>();
    context->AddMetadata("authorization", "Bearer " + token);
    return context;
  }
  int List() const {
    v1::ListJobsResponse response;
    EXPECT_TRUE(v1::Offloadd::Stub(channel).ListJobs(Context().get(), {}, &response).ok());
    return response.jobs_size();
  }
  StatusCode Inspect() const {
    v1::InspectJobRequest request;
    v1::InspectJobResponse response;
    request.set_id(kId);
    return v1::Offloadd::Stub(channel).InspectJob(Context().get(), request, &response).error_code();
  }
  StatusCode Drop() const {
    v1::DropJobRequest request;
    v1::DropJobResponse response;
    request.set_id(kId);
    request.set_force(true);
    return v1::Offloadd::Stub(channel).DropJob(Context().get(), request, &response).error_code();
  }
  wire::Reply Open(wire::Mode mode) const {
    const auto context = Context();
    wire::Sessions::Stub stub(channel);
    const auto stream = stub.Run(context.get());
    wire::Reply reply;
    EXPECT_TRUE(stream->Write(OpenRequest(mode)) && stream->Read(&reply));
    stream->WritesDone();
    stream->Finish();
    return reply;
  }

  std::shared_ptr<grpc::Channel> channel;
  std::string token = "none";
};

class Sharing : public testing::Test {
 protected:
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "this takes root";
    chmod(std::filesystem::path(socket_).parent_path().c_str(), 0755);
    ASSERT_EQ(OpenAs(kOwner, OpenRequest(wire::MODE_CREATE)).code(), 0);
  }

  // On the descriptor socket. The session lasts to the end of the test.
  wire::Reply OpenAs(uid_t uid, const wire::Request& request) {
    MessageSocket& socket = sessions_.emplace_back(ConnectAs(uid, DescriptorSocketPath(socket_)));
    wire::Reply reply;
    socket.Send(request, Seconds(30)).IgnoreError();
    EXPECT_TRUE(socket.Receive(reply, Seconds(30), &(given_ = UniqueFd())).ok());
    return reply;
  }

  Rpcs As(uid_t uid) {
    return {grpc::CreateInsecureChannelFromFd("daemon", ConnectAs(uid, socket_).Release())};
  }
  Rpcs With(const std::string& token) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    return {grpc::CreateCustomChannel(daemon_.address(true), grpc::InsecureChannelCredentials(),
                                      arguments),
            token};
  }

  const std::string token_ = "the-operators-token", read_token_ = "the-read-only-token";
  TestDaemon daemon_{
      {.token_file = FileOf(token_), .read_token_file = FileOf(read_token_), .socket_mode = 0666}};
  const std::string socket_ = daemon_.address() + sizeof "unix";
  std::list<MessageSocket> sessions_;
  UniqueFd given_;
};

TEST_F(Sharing, AnotherUserIsRefusedOnEveryRpcAndDescriptorRequest) {
  const Rpcs other = As(kOther);
  EXPECT_EQ(other.List(), 0);
  EXPECT_EQ(other.Inspect(), StatusCode::PERMISSION_DENIED);
  EXPECT_EQ(other.Drop(), StatusCode::PERMISSION_DENIED);
  for (const wire::Mode mode :
       {wire::MODE_CREATE, wire::MODE_REPLACE, wire::MODE_RECONNECT, wire::MODE_BORROW}) {
    EXPECT_EQ(other.Open(mode).code(), StatusCode::PERMISSION_DENIED) << mode;
    EXPECT_EQ(OpenAs(kOther, OpenRequest(mode)).code(), StatusCode::PERMISSION_DENIED) << mode;
    EXPECT_FALSE(given_.valid());
  }
  // The name means a job of their own.
  EXPECT_FALSE(other.Open(wire::MODE_ATTACH).has_progress());
  EXPECT_FALSE(OpenAs(kOther, OpenRequest(wire::MODE_ATTACH)).has_progress());
  EXPECT_EQ(OpenAs(kOther, OpenRequest(wire::MODE_REPLACE, 8)).code(), 0);

  const Rpcs owner = As(kOwner);
  EXPECT_EQ(std::pair(owner.List(), As(0).List()), std::pair(1, 2));
  EXPECT_EQ(owner.Inspect(), StatusCode::OK);
  EXPECT_EQ(OpenAs(kOwner, OpenRequest(wire::MODE_BORROW)).code(), 0);
  EXPECT_TRUE(given_.valid());
  EXPECT_EQ(OpenAs(kOwner, OpenRequest(wire::MODE_ATTACH)).epoch(), 2);
  EXPECT_EQ(owner.Drop(), StatusCode::OK);
}

TEST_F(Sharing, TheReadOnlyTokenOnlyInspects) {
  EXPECT_EQ(With("another-token-altogether").Inspect(), StatusCode::UNAUTHENTICATED);
  const Rpcs viewer = With(read_token_);
  EXPECT_EQ(viewer.List(), 1);
  EXPECT_EQ(viewer.Inspect(), StatusCode::OK);
  EXPECT_EQ(viewer.Drop(), StatusCode::PERMISSION_DENIED);
  for (int mode = 0; mode <= wire::Mode_MAX; ++mode) {
    EXPECT_EQ(viewer.Open(static_cast<wire::Mode>(mode)).code(), StatusCode::PERMISSION_DENIED);
  }
  EXPECT_FALSE(With(token_).Open(wire::MODE_ATTACH).has_progress());
  EXPECT_EQ(With(token_).Drop(), StatusCode::OK);
}

TEST_F(Sharing, ByDefaultOnlyTheDaemonsUserConnects) {
  const TestDaemon daemon;
  const std::string socket = daemon.address() + sizeof "unix";
  chmod(std::filesystem::path(socket).parent_path().c_str(), 0755);
  for (const std::string& path : {socket, DescriptorSocketPath(socket)}) {
    EXPECT_FALSE(ConnectAs(kOther, path).valid());
    EXPECT_TRUE(ConnectAs(0, path).valid());
  }
}

}  // namespace
}  // namespace offloadd
