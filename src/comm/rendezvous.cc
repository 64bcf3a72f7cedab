#include "comm/rendezvous.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <thread>
#include <vector>

namespace sluice {
namespace {

using MeetingClock = std::chrono::steady_clock;

struct Handshake {
  int32_t rank;
  int32_t size;
};

// A Unix socket's address in the abstract namespace.
struct SocketAddress {
  explicit SocketAddress(const std::string& name) {
    constexpr size_t kLongestName = 80;
    if (name.empty() || name.size() > kLongestName)
      throw PlanError(concat("a group's name must have from 1 to ", kLongestName, " bytes"));
    address.sun_family = AF_UNIX;
    concat("sluice-", geteuid(), '-', name)
        .copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address = {};
};

FileDescriptor new_socket() {
  return FileDescriptor(
      checked_call(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "open a socket"));
}

bool is_same_user(const FileDescriptor& connection) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(connection.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool readable_by(const FileDescriptor& socket, MeetingClock::time_point deadline) {
  pollfd wanted = {.fd = socket.number(), .events = POLLIN, .revents = 0};
  while (MeetingClock::now() < deadline) {
    if (poll(&wanted, 1, 100) > 0) return true;
  }
  return false;
}

// One byte, with room for a file descriptor beside it.
struct FileMessage {
  FileMessage() {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec payload = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {};
};

void send_file(const FileDescriptor& connection, const FileDescriptor& file) {
  FileMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = file.number();
  std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  checked_call(sendmsg(connection.number(), &message.header, MSG_NOSIGNAL), "reach a joining rank");
}

[[noreturn]] void give_up(const Rendezvous& rendezvous, const std::string& ranks) {
  throw DeviceError(concat("rank ", ranks, " did not join group \"", rendezvous.name, "\" within ",
                           std::chrono::duration<double>(rendezvous.timeout).count(), " s"));
}

}  // namespace

void offer_file(const Rendezvous& rendezvous, const FileDescriptor& file) {
  const auto deadline = MeetingClock::now() + rendezvous.timeout;
  const SocketAddress place(rendezvous.name);
  const FileDescriptor listener = new_socket();
  if (bind(listener.number(), place.get(), sizeof(place.address)) != 0)
    throw DeviceError(concat("group \"", rendezvous.name, "\" already has a rank 0"));
  checked_call(listen(listener.number(), rendezvous.size), "listen for ranks");

  std::vector<FileDescriptor> connections(rendezvous.size);
  std::vector<int> missing;
  for (int rank = 1; rank < rendezvous.size; ++rank) missing.push_back(rank);
  while (!missing.empty()) {
    if (MeetingClock::now() > deadline) give_up(rendezvous, join(missing));
    if (rendezvous.poll) rendezvous.poll(missing);
    if (!readable_by(listener, MeetingClock::now() + std::chrono::milliseconds(1))) continue;
    FileDescriptor connection(accept4(listener.number(), nullptr, nullptr, SOCK_CLOEXEC));
    Handshake peer_hello = {};
    if (!is_same_user(connection) || !readable_by(connection, deadline) ||
        recv(connection.number(), &peer_hello, sizeof(peer_hello), 0) != sizeof(peer_hello))
      continue;
    if (peer_hello.size != rendezvous.size) {
      throw DeviceError(concat("rank ", peer_hello.rank, " expects ", peer_hello.size,
                               " ranks in group \"", rendezvous.name, "\", and rank 0 expects ",
                               rendezvous.size));
    }
    if (std::erase(missing, peer_hello.rank) == 0)
      throw DeviceError(
          concat("group \"", rendezvous.name, "\" has two of rank ", peer_hello.rank));
    connections[peer_hello.rank] = std::move(connection);
  }
  for (int rank = 1; rank < rendezvous.size; ++rank) send_file(connections[rank], file);
}

FileDescriptor fetch_file(const Rendezvous& rendezvous, int rank) {
  const auto deadline = MeetingClock::now() + rendezvous.timeout;
  const SocketAddress place(rendezvous.name);
  const FileDescriptor connection = new_socket();
  while (connect(connection.number(), place.get(), sizeof(place.address)) != 0) {
    if (MeetingClock::now() > deadline) give_up(rendezvous, "0");
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  if (!is_same_user(connection))
    throw DeviceError(concat("group \"", rendezvous.name, "\" is held by another user"));
  const Handshake self = {rank, rendezvous.size};
  FileMessage message;
  if (send(connection.number(), &self, sizeof(self), MSG_NOSIGNAL) < 0 ||
      !readable_by(connection, deadline) ||
      recvmsg(connection.number(), &message.header, MSG_CMSG_CLOEXEC) <= 0 ||
      CMSG_FIRSTHDR(&message.header) == nullptr) {
    throw DeviceError(concat("group \"", rendezvous.name, "\" did not form; rank 0 has the cause"));
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof(number));
  return FileDescriptor(number);
}

}  // namespace sluice
